"""The monitor thread, which takes orders and stops the main thread."""
