"""The interface between a worker and an engine."""
