"""Each workflow does the work of one command."""
