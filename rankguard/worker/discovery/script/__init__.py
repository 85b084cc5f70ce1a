"""The script itself: its frames, the variables that live across steps, and the code that a loop can run."""
