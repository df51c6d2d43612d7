"""Each scenario is one way of driving the backends while they are timed."""
