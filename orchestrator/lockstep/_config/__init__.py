"""Describes what the user asks for, in one form whether it came from flags, a suite file or Python."""
