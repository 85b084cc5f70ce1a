"""A worker's connections to its peers and its agent, and how gloo's are aborted."""
