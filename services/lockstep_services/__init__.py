"""This package holds the Benchmark service and its engines. Clients use gRPC, and adapters use `engine_api`."""

__all__: list[str] = []
