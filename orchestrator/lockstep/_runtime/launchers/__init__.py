"""Starts a service as a local process or in a container."""
