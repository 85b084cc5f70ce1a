"""State as bytes. Reading it back never runs code."""
