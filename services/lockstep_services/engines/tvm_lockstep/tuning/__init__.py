"""Tuning searches for better tile sizes than those that Lockstep's rules choose."""
