"""Each workflow does the work of one command that goes beyond running a single case."""
