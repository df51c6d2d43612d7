"""Finds few nodes that show a fault, with few tries. These are pure functions of a test."""

from collections.abc import Callable, Sequence

# This says whether these nodes, cut out of the model, show the fault. It gives None if they fail for another reason.
Shows = Callable[[Sequence[int]], bool | None]

# These offsets are tried beside a cut that cannot be judged.
_NEIGHBOURS = (0, 1, -1, 2)


def shortest_run(nodes: Sequence[int], shows: Shows, ends: Sequence[int]) -> Sequence[int]:
    """Returns the shortest start of `nodes` that shows it, among the lengths in `ends`. The last is known to."""
    low, high = -1, len(ends) - 1
    while high - low > 1:
        middle = (low + high) // 2
        answers = ((i, shows(nodes[: ends[i]])) for step in _NEIGHBOURS if low < (i := middle + step) < high)
        middle, answer = next(((i, answer) for i, answer in answers if answer is not None), (middle, False))
        low, high = (low, middle) if answer else (middle, high)
    return nodes[: ends[high]]


def nearest_group(nodes: Sequence[int], shows: Shows) -> Sequence[int]:
    """Does what `shortest_run` does, where a short run is likely. All of `nodes` together are known to show it."""
    too_few, count = 0, 1
    while count < len(nodes) and not shows(nodes[:count]):
        too_few, count = count, 2 * count
    return shortest_run(nodes, shows, range(too_few + 1, min(count, len(nodes)) + 1))


def pruned(group: Sequence[int], shows: Shows, may_go_on: Callable[[], bool]) -> tuple[Sequence[int], bool]:
    """Drops each node that the fault does without, and says whether all were tried. The last is known to be needed."""
    kept = list(group)
    for node in reversed(group[:-1]):
        if not may_go_on():
            return kept, False
        if shows(rest := [other for other in kept if other != node]):
            kept = rest
    # Without its first node a group has other outputs, for which it may need fewer of the rest.
    return (kept, True) if kept[0] == group[0] else pruned(kept, shows, may_go_on)
