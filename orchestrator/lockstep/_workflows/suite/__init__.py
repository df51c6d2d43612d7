"""Runs the cases of a suite, and resumes one."""
