"""Divides a model into layers, and makes the copies of it that the layer check runs."""
