"""Turns a board's timing log into a result."""
