"""The agent of one host. `main.py` has its main loop, and each other module has one of its duties."""
