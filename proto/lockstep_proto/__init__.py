"""This package is the wire contract between Lockstep's orchestrator and its services.

`benchmark_pb2` and `benchmark_pb2_grpc` are public. Importing this package pulls in neither gRPC nor NumPy:
workers have no gRPC, and services have no NumPy.
"""

__all__ = ["PROTOCOL_VERSION"]

PROTOCOL_VERSION = 1
