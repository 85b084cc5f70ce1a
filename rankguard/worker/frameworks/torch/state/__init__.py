"""Reads and writes the state of torch's modules, optimizers and tensors."""
