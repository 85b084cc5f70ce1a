"""Recovery under a trainer, whose loop is a library's and whose script has no resilient function."""
