"""The token, the keys that follow from it, and TLS."""
