"""Times calls together with the copies of their inputs and outputs."""

import json
from collections.abc import Callable, Mapping
from time import perf_counter_ns

import numpy as np

from lockstep_proto._tensors import Array
from lockstep_services.worker.messages import TimedCall
from lockstep_services.worker.other_outputs import as_tensors


def time_with_copies(
    load: Callable[[], None],
    time: Callable[[int, int], list[float]],
    fetch: Callable[[], Mapping[str, Array]],
    count: int,
) -> tuple[list[float], list[TimedCall]]:
    """Returns each call's own milliseconds, and beside them its time with copies and its outputs' RMS."""
    samples: list[float] = []
    calls: list[TimedCall] = []
    for _ in range(count):
        start = perf_counter_ns()
        load()
        samples += time(1, 1)
        outputs = fetch()
        duration_ms = (perf_counter_ns() - start) / 1e6
        arrays = as_tensors(outputs).values()
        means = (np.square(array, dtype=np.float64).sum() / max(array.size, 1) for array in arrays)
        calls.append({"duration_ms": duration_ms, "output_rms": [json.dumps(float(mean**0.5)) for mean in means]})
    return samples, calls
