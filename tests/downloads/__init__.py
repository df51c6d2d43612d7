"""Tests that download models, releases or packages."""
