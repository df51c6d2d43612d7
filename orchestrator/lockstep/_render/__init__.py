"""Turns a report into the forms that people and other programs read."""
