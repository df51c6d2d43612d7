"""Runs one instance of a model under load, and samples what it computes."""

import gc
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import Runner
from lockstep_services.worker import messages
from lockstep_services.worker.other_outputs import as_tensors
from lockstep_services.worker.request_queue import RequestQueue

_Tensors = Mapping[str, Array]
# Looking at outputs takes at most this share of the time.
_SAMPLING_SHARE = 0.01


def _distance(one: _Tensors, other: _Tensors) -> float:
    """Returns the largest difference of two values, as a share of the largest in its output."""
    found = 0.0
    for name, array in one.items():
        if name not in other or array.shape != other[name].shape:
            return math.inf
        if array.tobytes() != other[name].tobytes():
            ours, theirs = (np.nan_to_num(x.astype(np.float64), nan=1e300) for x in (array, other[name]))
            with np.errstate(all="ignore"):
                found = max(found, float(np.abs(ours - theirs).max() / (np.abs(theirs).max() or 1)))
    return found


class OutputSample:
    """Keeps, for each input set, the first outputs and those that are the farthest from them."""

    def __init__(self) -> None:
        self._first: dict[int, _Tensors] = {}
        self._distances: dict[int, float] = {}
        self._unsent: dict[tuple[int, bool], _Tensors] = {}

    def add(self, input_set: int, outputs: _Tensors) -> None:
        first = self._first.get(input_set)
        distance = 0 if first is None else _distance(outputs, first)
        # Only a clearly larger distance counts, or an engine whose rounding varies would send ever more outputs.
        if first is None or distance > 2 * self._distances.get(input_set, 0):
            self._unsent[input_set, first is None] = copy = {name: np.array(x) for name, x in outputs.items()}
            self._first.setdefault(input_set, copy)
            self._distances[input_set] = distance

    def take_new(self) -> list[tuple[int, _Tensors]]:
        found, self._unsent = self._unsent, {}
        return [(input_set, outputs) for (input_set, _), outputs in found.items()]


def _batches(command: messages.Serve, queue: RequestQueue) -> Iterator[Sequence[int]]:
    """Yields the requests of each call. A queue that is always full has none to tell apart."""
    if not command.arrivals_ms:
        return itertools.repeat((), command.calls)
    queue.wait_until(command.busy_ms)
    return iter(lambda: queue.take(command.batch_size), [])


def serve(
    runner: Runner, input_sets: Sequence[_Tensors], command: messages.Serve, sample: OutputSample
) -> messages.InstanceTimes:
    """A call takes its inputs in, runs, and hands its outputs out, as a server's does."""
    times: messages.InstanceTimes = {"calls_ms": [], "requests": [], "latencies_ms": [], "checked": 0, "end_ms": 0}
    turns, sampling_ms = itertools.cycle(range(len(input_sets))), 0.0
    # Each instance starts on other inputs than its neighbours.
    order = itertools.islice(turns, (command.start + command.instance) % len(input_sets), None)
    with RequestQueue(Path(command.queue), command.arrivals_ms) as queue:
        gc.disable()
        queue.callback(gc.enable)
        for _ in range(command.discard):
            runner.run()
        queue.start_with(command.instances)
        for requests, index in zip(_batches(command, queue), order, strict=False):
            began_ms = queue.now_ms()
            runner.load(input_sets[index])
            runner.run()
            outputs = runner.outputs()
            times["end_ms"] = end_ms = queue.now_ms()
            times["calls_ms"].append(end_ms - began_ms)
            for request in requests:
                times["requests"].append(request)
                times["latencies_ms"].append(end_ms - command.arrivals_ms[request])
            if sampling_ms <= _SAMPLING_SHARE * end_ms and index not in command.unsampled:
                sample.add(index, as_tensors(outputs))
                times["checked"] += 1
                sampling_ms += queue.now_ms() - end_ms
    return times
