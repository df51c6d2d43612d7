"""Reads or generates a model's inputs and labels."""
