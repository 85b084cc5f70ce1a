"""The iterators that a script advances by itself: following them, and bringing them back to their positions."""
