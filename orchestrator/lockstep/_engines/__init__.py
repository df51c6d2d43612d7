"""Finds the engines that exist, and parses the syntax that names one as a backend."""
