"""Transformers' `Trainer`, and those that derive from it."""
