"""The controller: a core with no I/O or clock (`core`), and the gRPC server around it (`server`)."""
