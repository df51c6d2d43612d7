"""Transforms that turn one artifact into another, and time nothing."""
