"""Generates random graphs, judges what engines make of them, and reduces those that show a fault."""
