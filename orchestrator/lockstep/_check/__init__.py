"""Checks whether two backends compute the same thing."""
