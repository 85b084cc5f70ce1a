"""The PyTorch adapter. Whatever it needs of torch's private API is in `private`."""
