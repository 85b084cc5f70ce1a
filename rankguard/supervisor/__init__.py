"""The controller: a core with no I/O or clock (core.py), and the gRPC server around it (service/)."""
