"""Runs random graphs on backends, and turns the faults that they show into findings."""
