"""Each engine has one folder, in which `engine.toml` registers it and `adapter.py` loads and runs models."""
