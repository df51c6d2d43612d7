"""Finds the set-up in which each backend answers the most samples a second, and measures it."""
