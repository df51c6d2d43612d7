"""Follows the reports of a folder over time."""
