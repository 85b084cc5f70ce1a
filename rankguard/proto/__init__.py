"""What the launcher, the controller and the workers agree on: messages, events, shared memory and security."""
