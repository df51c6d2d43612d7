"""Finds a model by its name, and has it downloaded, built or exported where that is needed."""
