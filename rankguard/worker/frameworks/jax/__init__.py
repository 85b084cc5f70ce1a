"""JAX behind the worker's framework interface."""
