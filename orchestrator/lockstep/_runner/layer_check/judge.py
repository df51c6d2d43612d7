"""Computes layers again on the plain engine, from the values that a backend has shown, and judges the backend's."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lockstep._check.layers.rule import LIMITS, RIGHT, Codes, LayerError, Limits, NoiseSum, layer_error
from lockstep._check.padding import without_padding
from lockstep._check.rows import reordered_like
from lockstep._check.saturation import squashing_behind
from lockstep._check.ties import only_ties_differ, rankings_of
from lockstep._onnx.graph import attribute
from lockstep._onnx.layered.cut import Cut, cut_into
from lockstep._onnx.layered.model import Layer, LayeredModel
from lockstep._onnx.noisy import AS_WRITTEN, Rounding
from lockstep._onnx.precision import half_type_of, quantizes, reads_integers
from lockstep._runner.noise_meter import NoiseMeter
from lockstep_proto._tensors import Array, Tensors

# This much of a model's tensors is compared at a time.
_PART_BYTES = 128 << 20
# A layer that is still in doubt is judged again after each of these numbers of noisy runs.
_RUN_COUNTS = (2, 6, 24)
# A layer of floats whose error is this many times too large needs no more runs.
_BEYOND_DOUBT = 30
# Values within this many ulps of each other tie.
_TIE_ULPS = 4


def _has_nan(array: Array) -> bool:
    return array.dtype.kind == "f" and array.size > 0 and bool(np.isnan(array.min()))


@dataclass(frozen=True)
class LayerJudge:
    """Its methods raise BackendFailure where the plain engine does not run the layers."""

    meter: NoiseMeter
    model: LayeredModel
    rounding: Rounding = AS_WRITTEN
    # A layer within this rel_rms passes.
    tolerance: float = 0
    # The engine's copy has no gain at these norms.
    unscaled: Collection[str] = ()
    # The rows of these outputs may come in any order, and so may the indices that pick them.
    unordered: Sequence[str] = ()

    def errors(self, layers: Sequence[Layer], values: Tensors, *, with_noise: bool = True) -> dict[str, LayerError]:
        """Leaves out the layers that have no one right result. `values` holds the model's inputs too."""
        found: dict[str, LayerError] = {}
        for part in self.model.parts((x for x in layers if self._has_one_result(x, values)), _PART_BYTES):
            cut = cut_into(self.model, part, values, unscaled=self.unscaled)
            with self.meter.plain_session(cut.artifact, cut.inputs) as session:
                clean = Cut.by_layer(session.infer())
            errors = {layer.tensor: self._error(layer, values, clean[layer.tensor], None) for layer in part}
            doubtful = [layer for layer in part if errors[layer.tensor].fails]
            found |= errors
            if doubtful and with_noise:
                noisy = self._with_noise(doubtful, values, clean)
                found = {name: error for name, error in {**found, **noisy}.items() if error}
        return found

    def _has_one_result(self, layer: Layer, values: Tensors) -> bool:
        maker = self.model.graph.makers[layer.tensor]
        is_unsorted = maker.op_type == "TopK" and not attribute(maker, "sorted", 1)
        return not (is_unsorted or self.model.is_random(layer) or any(_has_nan(values[x]) for x in layer.sources))

    def _with_noise(self, layers: Sequence[Layer], values: Tensors, clean: Tensors) -> Mapping[str, LayerError | None]:
        cut = cut_into(self.model, layers, values, unscaled=self.unscaled, rounding=self.rounding)
        sums = {layer.tensor: NoiseSum(clean[layer.tensor]) for layer in layers}
        errors: dict[str, LayerError | None] = {}
        with self.meter.plain_session(cut.artifact, cut.inputs) as session:
            for count in range(1, _RUN_COUNTS[-1] + 1):
                wanted = [Cut.output_of(layer) for layer in layers]
                for name, noisy in Cut.by_layer(session.again(wanted, is_first=count == 1)).items():
                    sums[name].add(noisy)
                for layer in layers if count in _RUN_COUNTS else ():
                    noise = sums[layer.tensor]
                    error = self._error(layer, values, clean[layer.tensor], noise.rms)
                    errors[layer.tensor] = None if noise.changes_shape else error
                if count in _RUN_COUNTS:
                    layers = [x for x in layers if self._is_in_doubt(x, values, errors[x.tensor], count)]
                if not layers:
                    break
        return errors

    def _is_in_doubt(self, layer: Layer, values: Tensors, error: LayerError | None, runs: int) -> bool:
        """Where a layer rounds inside, one rare step of the engine's may take many runs to show in the noise."""
        if not (error and error.fails):
            return False
        nodes = (self.model.topology.nodes[index] for index in layer.nodes)
        is_smooth = values[layer.tensor].dtype.kind == "f" and not any(map(quantizes, nodes))
        return not (is_smooth and runs > _RUN_COUNTS[0] and error.excess > _BEYOND_DOUBT and error.rel_rms > 0.01)

    def _limits(self, layer: Layer, found: Array) -> Limits:
        nodes = [self.model.topology.nodes[index] for index in layer.nodes]
        precisions = [self.rounding.precision, half_type_of(self.model.graph, nodes), found.dtype.name]
        return max((LIMITS[x] for x in (*precisions, "float32") if x in LIMITS), key=lambda limits: limits.ulp)

    def _codes(self, layer: Layer, found: Array) -> Codes:
        if not (quantizes(self.model.graph.makers[layer.tensor]) and found.dtype.kind in "iu"):
            return ""
        nodes = (self.model.topology.nodes[index] for index in layer.nodes)
        return "of integers" if any(map(reads_integers, nodes)) else "of floats"

    def _error(self, layer: Layer, values: Tensors, clean: Array, noise: Array | None) -> LayerError:
        name, graph = layer.tensor, self.model.graph
        found = values[name]
        if found.size != clean.size:
            return LayerError(1, 1e30, f"in its shape: {[*found.shape]} against {[*clean.shape]}")
        found = found.reshape(clean.shape)
        if np.array_equal(found, clean):
            return RIGHT
        limits, maker = self._limits(layer, found), graph.makers[name]
        ties = _TIE_ULPS * limits.ulp
        ranking = rankings_of(maker).get(name)
        ranked = values.get(ranking.values) if ranking else None
        if ranking and ranked is not None and only_ties_differ(found, clean, ranked, ranking.axis, ties):
            return RIGHT
        inputs = {one.name: values[one.name] for one in self.model.model.inputs}
        found, clean = (without_padding(self.model.model.graph, inputs, name, x) for x in (found, clean))
        error = layer_error(found, clean, noise, limits, self._codes(layer, found))
        for other in self._other_forms(name, found, clean) if error.fails else ():
            error = min(error, layer_error(other, clean, noise, limits), key=lambda one: one.excess)
        return replace(error, excess=min(error.excess, 1)) if error.rel_rms <= self.tolerance > 0 else error

    def _other_forms(self, name: str, found: Array, clean: Array) -> Iterator[Array]:
        """Yields the result with changes that make no difference to the user."""
        model = self.model.model
        for squashing in (squashing_behind(model, output) for output in model.outputs):
            if squashing and squashing.scores == name:
                yield squashing.aligned(found, clean)
        if name in self.unordered or (self.unordered and found.dtype == np.int64):
            yield reordered_like(found, clean)
