"""Tests that need Docker."""
