"""Holds the input sets that the timed calls go through."""

from collections.abc import Mapping, Sequence

import numpy as np

from lockstep_common.padding import shapes_of
from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import Runner


class Requests:
    def __init__(self, input_sets: Sequence[Mapping[str, Array]]) -> None:
        self.input_sets = input_sets
        self._buffers: dict[str, Array] = {}

    @property
    def kept_mb(self) -> float:
        """Returns the memory that they take, which no deployment would need."""
        return sum(array.nbytes for inputs in self.input_sets for array in inputs.values()) / 2**20

    def by_size(self) -> list[Mapping[str, Array]]:
        """Returns one set of each size, the smallest first, or none if all have the same."""
        distinct = {str(shapes_of(inputs)): inputs for inputs in self.input_sets}.values()
        ordered = sorted(distinct, key=lambda inputs: sum(array.size for array in inputs.values()))
        return ordered if len(ordered) > 1 else []

    def _fresh(self, index: int) -> dict[str, Array]:
        """Copies a set, so that it is in the CPU's caches also for an engine that reads its inputs in place."""
        inputs = self.input_sets[index]
        if shapes_of(inputs) != shapes_of(self._buffers):
            self._buffers = {name: np.empty_like(array) for name, array in inputs.items()}
        for name, array in inputs.items():
            np.copyto(self._buffers[name], array)
        return dict(self._buffers)

    def time(self, runner: Runner, order: Sequence[int], calls_per_sample: int, discard: int) -> list[float]:
        """Times one sample on each of these sets, and drops the first few. Loading lies outside the timed span."""
        samples: list[float] = []
        for place, index in enumerate(order):
            runner.load(self._fresh(index))
            found = runner.time(1, calls_per_sample)
            if place >= discard:
                samples += found
        return samples
