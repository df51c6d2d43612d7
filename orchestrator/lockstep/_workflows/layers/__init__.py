"""Times the distinct layers of a model one by one, to find those behind a difference in speed."""
