"""Finds the release or commit in which outputs, speed, memory or load time changed."""
