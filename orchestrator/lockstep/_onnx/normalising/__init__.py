"""Rewrites a model into a plainer one that computes the same, for an engine that refuses the original."""
