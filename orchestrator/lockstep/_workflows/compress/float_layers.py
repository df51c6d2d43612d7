"""Finds how many of the most sensitive layers must return to float, so that the accuracy meets its limit."""

from collections.abc import Callable


def fewest_that_suffice(suffices: Callable[[int], bool], most: int) -> int | None:
    """Returns None if not even `most` do. It doubles the count and then bisects, since each try scores a model."""
    too_few, count = -1, 0
    while not suffices(count):
        if count == most:
            return None
        too_few, count = count, min(2 * count or 1, most)
    while count - too_few > 1:
        middle = (too_few + count) // 2
        too_few, count = (too_few, middle) if suffices(middle) else (middle, count)
    return count
