"""Checks the settings together. Each module makes one part of the Options, or refuses the job."""
