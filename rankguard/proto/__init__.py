"""What launcher, supervisor and worker agree on: messages, their framing, the status page and the token."""
