"""Runs a case on its backends, and assembles what the report says of it."""
