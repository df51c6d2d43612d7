"""Prunes, quantizes and distills a model, and measures each stage."""
