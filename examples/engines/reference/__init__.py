"""This package adds the engine `reference` to Lockstep."""
