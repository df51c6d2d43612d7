"""Turns timing samples into intervals, verdicts and warnings."""
