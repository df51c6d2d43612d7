"""Starts services, and talks to them."""
