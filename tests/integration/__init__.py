"""Tests of the command line, with real services and engines."""
