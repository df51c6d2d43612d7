"""Decides whether rounding explains a difference: it does if perturbed inputs move a backend's own result as far."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from lockstep._check.compare import special_codes
from lockstep._workflows.locate.subgraph_runner import SubgraphRunner
from lockstep_proto._tensors import Array, Tensors

_PERTURBATIONS = 8
# Rounding may move a result this many times as far as a perturbation does.
_MARGIN = 10
# Their sums can cancel, and the order of a sum is the engine's to choose. Any other node has one answer for its inputs.
_SUMMING = (
    "Attention", "AveragePool", "Conv", "CumSum", "DFT", "Det", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "Mean",
    "Normalization", "RNN", "ReduceSum", "STFT", "Sum",
)  # fmt: skip
_DISCONTINUOUS = (
    "Arg", "Cast", "Ceil", "Equal", "Floor", "Greater", "Hardmax", "Less", "Mod", "NonMaxSuppression", "NonZero",
    "Quantize", "Round", "Sign", "Thresholded", "TopK",
)  # fmt: skip


def sums(node: onnx.NodeProto) -> bool:
    return any(part in node.op_type for part in _SUMMING)


def _rounding_step(runner: SubgraphRunner) -> float:
    return 2.0**-11 if runner.uses_tf32 or runner.extractor.graph.precision == "float16" else 2.0**-22


def most_for_one_node(runner: SubgraphRunner) -> float:
    """Returns the rel_rms that rounding explains in a node whose sums do not cancel."""
    return 2 * _MARGIN * _rounding_step(runner)


@dataclass(frozen=True)
class Perturbations:
    """Perturbs inputs by about as much as rounding does, to see how far that moves a result."""

    size: float
    margin: float

    @staticmethod
    def for_nodes(runner: SubgraphRunner, nodes: Iterable[onnx.NodeProto]) -> "Perturbations":
        """Chooses the size. A result that jumps does not move in proportion, so there the margin goes into the size."""
        if any(part in node.op_type for node in nodes for part in _DISCONTINUOUS):
            return Perturbations(_MARGIN * _rounding_step(runner), 0)
        return Perturbations(_rounding_step(runner), _MARGIN)

    def applied_to(self, inputs: Tensors) -> list[Tensors]:
        random = np.random.default_rng(0)

        def perturb(array: Array) -> Array:
            if array.dtype.kind != "f":
                return array
            with np.errstate(over="ignore"):
                moved = np.asarray(array * (1 + self.size * random.standard_normal(array.shape)), array.dtype)
            return np.where(special_codes(array.astype(np.float64)) == 0, moved, array)

        return [{name: perturb(array) for name, array in inputs.items()} for _ in range(_PERTURBATIONS)]

    def less_rounding(self, output: Array, runs: Sequence[Array]) -> Array:
        """Returns `output`, with the reference's value wherever the perturbations explain it.

        The first run is the one not perturbed. Each element is judged alone, or one sensitive row would excuse a fault
        in all the others.
        """
        reference = runs[0]
        if (output.shape, output.dtype) != (reference.shape, reference.dtype):
            return output
        values, explained = output.astype(np.float64), np.zeros(output.shape, bool)
        low = high = reference.astype(np.float64)
        for run in (run.astype(np.float64) for run in runs if run.shape == reference.shape):
            low, high = np.fmin(low, run), np.fmax(high, run)
            explained |= np.isnan(run) & np.isnan(values)
        with np.errstate(invalid="ignore"):
            room = np.nan_to_num(self.margin * (high - low) / 2, posinf=0)
            explained |= (low - room <= values) & (values <= high + room)
        return np.where(explained, reference, output)
