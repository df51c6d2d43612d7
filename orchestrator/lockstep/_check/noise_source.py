"""Turns a model's noisy runs into the noise of each output, with no more runs than a verdict needs."""

from collections.abc import Callable, Collection, Iterator, Sequence

from lockstep._check.compare import has_non_finite
from lockstep._check.padding import without_padding
from lockstep._check.rounding import Scales, noise_of
from lockstep._onnx.model import Model
from lockstep._onnx.noisy import AS_WRITTEN, Rounding
from lockstep._schema.outputs import Noise
from lockstep_proto._tensors import Array, Tensors

# Each later count is tried only if the one before it leaves a difference unexplained.
# The noise that a report records for `compare` stops at the second.
RUN_COUNTS = (2, 6, 16)

# This gives the outputs of that many noisy runs of a model on the inputs, or none if there can be no such runs.
NoisyRuns = Callable[[Model, Tensors, int, Rounding], Sequence[Tensors]]


def no_runs(*_: object) -> Sequence[Tensors]:
    return ()


class NoiseSource:
    def __init__(self, input_sets: Sequence[Tensors], noisy_runs: NoisyRuns) -> None:
        self._input_sets, self._noisy_runs = input_sets, noisy_runs
        self._scales: dict[tuple[int, str, int, Rounding], Scales] = {}
        self._found: dict[tuple[int, str, int, Rounding], dict[int, Noise | None]] = {}

    def measurements(
        self, model: Model, name: str, input_set: int, like: Array, rounding: Rounding = AS_WRITTEN
    ) -> Iterator[tuple[Noise, Scales]]:
        """Yields a tensor's noise from ever more runs. The first array that is given for it sets the scales."""
        key, inputs = (id(model), name, input_set, rounding), self._input_sets[input_set]
        if not like.size:
            return
        if key not in self._scales:
            self._scales[key], self._found[key] = Scales.of(like), {}
        scales, found = self._scales[key], self._found[key]
        if scales.values.shape != (like.shape or (1,)) or scales.values.dtype != like.dtype:
            return
        for count in RUN_COUNTS:
            if count not in found:
                if not (runs := [run[name] for run in self._noisy_runs(model, inputs, count, rounding) if name in run]):
                    return
                runs = [without_padding(model.graph, inputs, name, run) for run in runs]
                found[count] = noise_of(runs, scales, name, input_set)
            if noise := found[count]:
                yield noise, scales

    def measured(self, models: Collection[Model]) -> list[Noise]:
        """Returns what is known of these models' outputs, from the most runs."""
        outputs = {(id(model), name) for model in models for name in model.outputs}
        known = (
            found
            for (owner, name, _, own), found in self._found.items()
            if (owner, name) in outputs and own == AS_WRITTEN
        )
        return [noise for found in known if found and (noise := found[max(found)])]

    def overflows(self, model: Model, name: str, input_set: int) -> bool:
        """Says whether the model itself, with no node fused, gives NaN or infinity in this output."""
        runs = self._noisy_runs(model, self._input_sets[input_set], RUN_COUNTS[0], AS_WRITTEN)
        return any(has_non_finite(run[name]) for run in runs if name in run)
