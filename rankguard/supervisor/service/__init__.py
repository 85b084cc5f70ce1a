"""The controller's I/O: the gRPC server and the metrics."""
