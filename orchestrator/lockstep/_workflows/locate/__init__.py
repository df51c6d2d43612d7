"""Narrows a mismatch or a failure down to a few nodes."""
