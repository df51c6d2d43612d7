"""This one loop times every engine."""

import gc
import itertools
from collections.abc import Callable
from time import perf_counter_ns


def time_calls(run: Callable[[], object], samples: int, calls_per_sample: int) -> list[float]:
    """Returns the milliseconds per call of each sample."""
    elapsed = []
    collecting = gc.isenabled()
    gc.disable()
    try:
        for _ in range(samples):
            calls = itertools.repeat(None, calls_per_sample)
            start = perf_counter_ns()
            for _ in calls:
                run()
            elapsed.append(perf_counter_ns() - start)
    finally:
        if collecting:
            gc.enable()
    return [nanoseconds / calls_per_sample / 1e6 for nanoseconds in elapsed]
