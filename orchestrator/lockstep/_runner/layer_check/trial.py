"""Judges the values that a backend has shown for one input set, against the reference's layers."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np

import lockstep
from lockstep._base.cache import cached_file, fingerprint
from lockstep._check.layers.pairing import are_related, can_stand_for, is_mended, paired_by_values, suspect_pairs
from lockstep._check.layers.rule import LayerError
from lockstep._check.saturation import squashing_behind
from lockstep._engines.discovery import plain_engine
from lockstep._onnx.layered.gain import GAIN
from lockstep._onnx.layered.model import Layer, LayeredModel
from lockstep._onnx.model import Model
from lockstep._runner.layer_check.judge import LayerJudge
from lockstep._runner.layer_check.showing import Shown
from lockstep_proto._blobs import file_sha256
from lockstep_proto._tensors import Array, Tensors, set_sha256


@dataclass(frozen=True)
class Judged:
    # These are keyed by the ends of the reference's layers.
    errors: dict[str, LayerError]
    # The reference was cut at these tensors. Each has the name that it has in the backend's own model.
    cuts: dict[str, str]


def scores_of(model: Model) -> dict[str, str]:
    """Names what goes into each output's last softmax or the like, keyed by output."""
    found = {name: squashing_behind(model, name) for name in model.outputs}
    return {name: last.scores for name, last in found.items() if last and last.scores in model.graph.makers}


@functools.cache
def _code() -> str:
    root = Path(lockstep.__file__).parent
    files = sorted(
        path for folder in ("_check", "_onnx", "_runner/layer_check") for path in (root / folder).rglob("*.py")
    )
    return fingerprint([*map(file_sha256, files)], plain_engine().version)


def _dequantized(model: LayeredModel, shown: Tensors) -> dict[str, Array]:
    """Replaces each quantizer's codes by the floats that they stand for, under the name of what was quantized."""
    values = {}
    for name, array in shown.items():
        node = model.graph.makers.get(name)
        constants = [*map(model.graph.constant, node.input[1:])] if node and node.op_type == "QuantizeLinear" else []
        if node and constants and all(one is not None and one.size == 1 for one in constants):
            scale, zero = (np.float32(np.ravel(one)[0]) for one in [*constants, 0][:2])
            values[node.input[0]] = (array - zero) * scale
        elif array.dtype.kind == "f":
            values.setdefault(name, array)
    return values


@dataclass(frozen=True)
class Trial:
    """Judges the layers of `own` that end in `ends`. Its methods raise BackendFailure."""

    judge: LayerJudge
    own: LayeredModel
    ends: Sequence[str]
    # In another file, these tensors of the reference are looked for by their values.
    wanted: Sequence[str] = ()
    # These are known to be pairs. Each has the reference's name first.
    sure: Mapping[str, str] = field(default_factory=dict)

    def judged(self, shown: Shown) -> Judged:
        return self._cached(shown, self._of_same_file if self.own is self.judge.model else self._of_other_file)

    def against_original(self, original: LayeredModel, shown: Shown) -> Judged:
        """Returns how far each layer is from that of the same model in a higher precision."""
        trial = replace(self, judge=LayerJudge(self.judge.meter, original), wanted=original.boundaries)
        return trial._cached(shown, trial._of_lower_precision)

    def _cached(self, shown: Shown, judge: Callable[[Tensors, Tensors], Judged]) -> Judged:
        """The same values get the same verdict, so a run that repeats an earlier one downloads nothing."""
        files = [[file.sha256 for file in one.model.files] for one in (self.own, self.judge.model)]
        rule = (
            judge.__name__,
            self.judge.rounding,
            self.judge.tolerance,
            sorted(self.judge.unscaled),
            self.judge.unordered,
            _code(),
        )
        key = fingerprint(files, rule, self.ends, self.wanted, self.sure, set_sha256(shown.inputs), shown.hashes)

        def make() -> bytes:
            return msgspec.json.encode(judge(shown.fetch(), shown.inputs))

        return msgspec.json.decode(cached_file(f"layers-{key}", "errors.json", make).read_bytes(), type=Judged)

    def _of_same_file(self, shown: Tensors, inputs: Tensors) -> Judged:
        return self._settled({name: name for name in shown}, {**inputs, **shown}, self.sure, ())

    def _settled(
        self, pairs: Mapping[str, str], values: Tensors, sure: Collection[str], undone: Collection[str]
    ) -> Judged:
        """Judges the layers, and joins two where only the tensor that is shown between them is off."""
        reference = self.judge.model
        known: dict[Layer, LayerError | None] = {}

        def without(dropped: Collection[str]) -> tuple[dict[str, Layer], dict[str, LayerError]]:
            layers = reference.layers(pairs.keys() - {*dropped})
            new = [layer for name, layer in layers.items() if pairs[name] in self.ends and layer not in known]
            errors = self.judge.errors(new, values)
            known.update({layer: errors.get(layer.tensor) for layer in new})
            return layers, {name: error for name, layer in layers.items() if (error := known.get(layer))}

        layers, errors = without(())
        suspects = suspect_pairs(layers, errors, undone) - {*sure, *reference.model.outputs}
        joined, joined_errors = without(suspects)
        for name, layer in joined.items():
            if not is_mended(errors.get(name), joined_errors.get(name)):
                suspects -= {*reference.tensors_in(layer)}
        return Judged(without(suspects)[1], {name: own for name, own in pairs.items() if name not in suspects})

    def _paired(
        self, shown: Tensors, inputs: Tensors, sure: Mapping[str, str], *, trusts_names: bool = True
    ) -> tuple[dict[str, str], Tensors]:
        """Returns the other file's name and value for each of the reference's tensors that it has."""
        reference = self.judge.model
        pairs = {name: name for name in shown if reference.is_inner(name) and name not in sure.values()}
        pairs |= {theirs: ours for theirs, ours in sure.items() if ours in shown and reference.is_inner(theirs)}
        parts = reference.parts(reference.layers(self.wanted).values(), sum(4 * x.size for x in shown.values()) * 2)
        wanted = [layer.tensor for layer in next(parts, [])]
        taken = {name: array for name, array in inputs.items() if name != GAIN or reference.scaled}
        with self.judge.meter.plain_session(reference.exposing([*dict.fromkeys([*pairs, *wanted])]), taken) as session:
            theirs = session.infer()
        pairs = {name: own for name, own in pairs.items() if can_stand_for(shown[own], theirs[name])}
        pairs = {name: own for name, own in pairs.items() if shown[own].shape == theirs[name].shape or name in sure}
        pairs = {name: own for name, own in pairs.items() if trusts_names or are_related(shown[own], theirs[name])}
        left = {name: array for name, array in shown.items() if name not in pairs.values()}
        pairs |= paired_by_values(left, {name: theirs[name] for name in wanted if name not in pairs})
        return pairs, {name: shown[own].reshape(theirs[name].shape) for name, own in pairs.items()}

    def _of_other_file(self, shown: Tensors, inputs: Tensors) -> Judged:
        reference = self.judge.model
        ours = scores_of(self.own.model)
        sure = {scores: ours[output] for output, scores in scores_of(reference.model).items() if output in ours}
        sure |= self.sure
        pairs, values = self._paired(shown, inputs, sure)
        return self._settled(pairs, {**inputs, **values}, sure, reference.scaled)

    def _of_lower_precision(self, shown: Tensors, inputs: Tensors) -> Judged:
        pairs, values = self._paired(_dequantized(self.own, shown), inputs, {}, trusts_names=False)
        layers = [*self.judge.model.layers(pairs).values()]
        return Judged(self.judge.errors(layers, {**inputs, **values}, with_noise=False), pairs)
