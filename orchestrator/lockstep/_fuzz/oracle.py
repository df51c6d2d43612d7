"""Decides whether two results of a graph differ by more than rounding can explain.

The graph is evaluated many times with a little noise at every node that rounds. How far an element moves in those runs
is how far two correct engines may be apart in it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lockstep._base.text import shape_text
from lockstep._fuzz.defined import EXACT, op_types
from lockstep._fuzz.evaluation import Evaluate, evaluator
from lockstep._fuzz.sample import Node, Sample
from lockstep_proto._tensors import Array, Tensors

# Each pair of runs has opposite noise, so a value on a threshold crosses it in one of them.
_PAIRS_OF_RUNS = 6
_MARGIN = 4
# These give the noise as a share of each value. Engines may compute float64 in float32.
_RELATIVE = {"float16": 3e-3, "float32": 3e-5, "float64": 3e-5}
# Functions such as the sigmoid are approximated to within a fixed error, however small their result is.
_ABSOLUTE = {"float16": 1e-3, "float32": 1e-6, "float64": 1e-6}
_LONGEST_REACH = 1e3
_SUBNORMAL = {"float16": 3e-5, "float32": 1e-30, "float64": 1e-30}
# These give zero for zeros, and small results for small operands.
_ARITHMETIC = op_types(
    "Add AveragePool Cast CastLike Conv ConvTranspose CumProd CumSum Div Einsum Gemm GlobalAveragePool LeakyRelu "
    "MatMul Mean Mul PRelu Reciprocal ReduceL1 ReduceL2 ReduceMean ReduceProd ReduceSum ReduceSumSquare "
    "ScatterElements ScatterND Sqrt Sub Sum"
)
# These decide a shape, or must stay whole.
_PARAMETERS = ("scales", "roi", "start", "limit", "delta", "ratio")

Symptom = Literal["shape", "type", "values"]


@dataclass(frozen=True)
class Difference:
    symptom: Symptom
    text: str


def _rounds(node: Node, values: Mapping[str, Array]) -> bool:
    if node.op_type in ("Cast", "CastLike"):
        return values[node.outputs[0]].dtype.kind == "f"
    if node.op_type == "QuantizeLinear":
        return bool((np.frexp(values[node.inputs[1]])[0] != 0.5).any())
    return node.op_type not in EXACT


def _disturbed(array: Array, random: np.random.Generator, sign: int, reach: float | None = None) -> Array:
    """With a `reach`, the noise also has a fixed part, which grows with that magnitude."""
    if array.dtype.kind != "f":
        return array
    dtype = array.dtype.name
    relative, absolute = sign * random.standard_normal((2, *array.shape))
    # A float16 may have underflowed to zero, where a wider type between the nodes keeps its value.
    floor = _SUBNORMAL[dtype] * ((array != 0) | (dtype == "float16")) + (_ABSOLUTE[dtype] * reach if reach else 0)
    return np.asarray(array * (1 + _RELATIVE[dtype] * relative) + absolute * floor).astype(array.dtype)


def _reach(node: Node, values: Mapping[str, Array]) -> float | None:
    # An engine may add float16 up in that type, which loses digits of the largest partial sum.
    if node.op_type in _ARITHMETIC and values[node.outputs[0]].dtype != np.float16:
        return None
    arrays = [values[name] for name in (*node.inputs[:1], *node.outputs)]
    return min(1 + max(np.abs(one.astype(np.float64)).max(initial=0) for one in arrays) / 4, _LONGEST_REACH)


class Oracle:
    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        # This holds how far each element has moved so far. An output is left out if the noise changes even its shape.
        self._spreads = {name: np.zeros(array.shape) for name, array in sample.expected.items()}
        self._seeds = [*range(_PAIRS_OF_RUNS * any(_rounds(node, sample.values) for node in sample.nodes))]
        self._evaluators: dict[Node, Evaluate] = {}

    def _noisy_run(self, seed: int, sign: int) -> Tensors:
        sample, random = self._sample, np.random.default_rng(seed)
        values = dict(sample.values)
        for node, evaluate in self._evaluators.items():
            if not _rounds(node, values):
                values.update(zip(node.outputs, evaluate(values), strict=True))
                continue
            given = {name: values[name] for name in node.inputs if name}
            for formal, name in node.named_inputs(sample.opset):
                # A power of a negative number needs a whole exponent.
                if formal not in _PARAMETERS and (node.op_type, formal) != ("Pow", "Y"):
                    given[name] = _disturbed(values[name], random, sign)
            results = (_disturbed(one, random, sign, _reach(node, sample.values)) for one in evaluate(given))
            values.update(zip(node.outputs, results, strict=True))
        return {name: values[name] for name in sample.outputs}

    def _widen(self) -> None:
        """Makes one more pair of noisy runs."""
        sample, seed = self._sample, self._seeds.pop()
        self._evaluators = self._evaluators or {
            one: evaluator(one, sample.opset, sample.values) for one in sample.nodes
        }
        for sign in (1, -1):
            try:
                with np.errstate(all="ignore"):
                    noisy = self._noisy_run(seed, sign)
            except Exception:  # The noise has changed a shape or an index, so that a later node fails.
                self._spreads = {}
                return
            self._spreads = {
                name: np.maximum(spread, _distance(noisy[name], sample.values[name]))
                for name, spread in self._spreads.items()
                if noisy[name].shape == spread.shape
            }

    def differences(self, found: Tensors, wanted: Tensors) -> dict[str, Difference]:
        """Returns how each output differs. A wrong shape comes first, since it explains wrong values too."""
        names = [name for name in self._sample.outputs if not _is_close(found.get(name), wanted.get(name))]
        while True:
            pairs = [(name, one) for name in names if (one := self._of_output(name, found.get(name), wanted.get(name)))]
            # More runs can only widen the tolerances, and the first pair explains most differences.
            if not (pairs and self._seeds):
                return dict(sorted(pairs, key=lambda pair: pair[1].symptom == "values"))
            self._widen()

    def _of_output(self, name: str, found: Array | None, wanted: Array | None) -> Difference | None:
        if found is None or wanted is None:
            return Difference("shape", f"output {name!r} is missing")
        if found.dtype != wanted.dtype:
            return Difference("type", f"output {name!r} is {found.dtype}, not {wanted.dtype}")
        if (spread := self._spreads.get(name)) is None:
            return None
        if found.shape != wanted.shape:
            shapes = f"{shape_text(found.shape)}, not {shape_text(wanted.shape)}"
            return Difference("shape", f"output {name!r} has the shape {shapes}")
        if found.shape != spread.shape or not (off := _distance(found, wanted) > _MARGIN * spread).any():
            return None
        index = tuple(int(one) for one in np.argwhere(off)[0])
        first = f"the first at {list(index)}: {found[index]!s} for {wanted[index]!s}"
        return Difference("values", f"output {name!r}: {off.sum()} of {off.size} values differ, {first}")

    def limits(self, found: Tensors, wanted: Tensors) -> dict[str, float]:
        """Returns one bound for each output that tells these two apart, since a short script has no room for more."""
        while self._seeds:
            self._widen()
        limits = {}
        for name, spread in self._spreads.items():
            tolerance = _MARGIN * spread
            limit = float(tolerance[np.isfinite(tolerance)].max(initial=0))
            if name in found and name in wanted and found[name].shape == wanted[name].shape == tolerance.shape:
                distance = _distance(found[name], wanted[name])
                limit = min(limit, float(distance[distance > tolerance].max(initial=0)) / 2 or limit)
            limits[name] = float(f"{limit:.3g}")
        return {**dict.fromkeys(wanted, 0.0), **limits}


def _distance(first: Array, second: Array) -> Array:
    """Is infinite where integers differ, or only one side is finite."""
    is_same = (first == second) | ((first != first) & (second != second))
    if first.dtype.kind != "f":
        return np.where(is_same, 0.0, np.inf)
    # An engine may flush the subnormal numbers of float32 to zero.
    is_same |= np.maximum(np.abs(first), np.abs(second)).astype(np.float64) < np.finfo(np.float32).tiny
    with np.errstate(all="ignore"):
        return np.where(
            is_same, 0.0, np.nan_to_num(np.abs(first.astype(np.float64) - second), nan=np.inf, posinf=np.inf)
        )


def _is_close(found: Array | None, wanted: Array | None) -> bool:
    """Spares the noisy runs for the many outputs that are within a few units in the last place."""
    if found is None or wanted is None or (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return False
    if found.dtype.kind != "f":
        return np.array_equal(found, wanted)
    return bool(np.allclose(found, wanted, _RELATIVE[found.dtype.name] / 3, 0, equal_nan=True))
