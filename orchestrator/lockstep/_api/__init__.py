"""Provides the Python functions. docs/guides/python.md has examples."""
