"""Finds the release in which outputs or speed changed."""
