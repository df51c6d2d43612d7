from hypothesis import settings

# Hypothesis draws the same examples on every run.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
