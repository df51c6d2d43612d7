"""The gRPC server. It checks requests and moves files, and its workers do the rest."""
