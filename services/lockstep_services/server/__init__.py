"""The gRPC server checks requests and moves files, and its workers do the rest."""
