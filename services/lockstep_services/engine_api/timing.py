"""The one loop that times every engine."""

import gc
import itertools
import json
from collections.abc import Callable, Mapping
from time import perf_counter_ns

import numpy as np

from lockstep_proto._tensors import Array


def time_calls(run: Callable[[], object], samples: int, calls_per_sample: int) -> list[float]:
    """Milliseconds per call, for each sample."""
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


def time_with_copies(
    load: Callable[[], None],
    time: Callable[[int, int], list[float]],
    fetch: Callable[[], Mapping[str, Array]],
    count: int,
) -> tuple[list[float], list[dict[str, object]]]:
    """Each call's own milliseconds, and beside them those with its copies and its outputs' RMS."""
    samples: list[float] = []
    calls: list[dict[str, object]] = []
    for _ in range(count):
        start = perf_counter_ns()
        load()
        samples += time(1, 1)
        outputs = fetch()
        duration_ms = (perf_counter_ns() - start) / 1e6
        means = (np.square(array, dtype=np.float64).sum() / max(array.size, 1) for array in outputs.values())
        # As text, which is how protobuf's JSON spells what is not finite.
        calls.append({"duration_ms": duration_ms, "output_rms": [json.dumps(float(mean**0.5)) for mean in means]})
    return samples, calls
