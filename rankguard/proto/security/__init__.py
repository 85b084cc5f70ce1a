"""The token, the keys that are derived from it, and TLS."""
