"""What workers print, on its way to the logs and the console."""
