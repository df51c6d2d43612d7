"""Holds what the orchestrator, the services and their workers all use, apart from the protocol."""
