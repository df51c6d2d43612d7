"""Turns a model's name and the user's data into a model with its inputs."""
