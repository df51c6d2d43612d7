"""Judges the layers of a model, each on the inputs that the engine itself gave it."""
