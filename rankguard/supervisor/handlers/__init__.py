"""What the controller does about each message and deadline."""
