"""Turns a plan's kernels and weights into object files, with the code that calls the kernels in order."""
