"""Writes results into users' folders without losing anything that is there."""
