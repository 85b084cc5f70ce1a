"""The monitor thread, which takes the controller's orders, watches the main thread, and stops it."""
