"""`rankguard export`: one item of a checkpoint, in a format that other libraries load."""
