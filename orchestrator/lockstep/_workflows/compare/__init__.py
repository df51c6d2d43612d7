"""Compares two stored reports."""
