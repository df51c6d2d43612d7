"""Builds an engine's environment or image."""
