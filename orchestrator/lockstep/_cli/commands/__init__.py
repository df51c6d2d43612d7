"""Declares the commands. Each imports its workflow only when it runs, so that `--help` and the others start quickly."""
