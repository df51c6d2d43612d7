"""A worker is the process that holds one engine and one model. It runs in the engine's environment."""
