"""The JAX adapter. Whatever it needs of JAX's private API is in `private`."""
