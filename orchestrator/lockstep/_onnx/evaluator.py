"""Runs ONNX's reference evaluator in a process of its own, since it is slow and can run out of memory."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from lockstep._base.isolated import call_isolated
from lockstep._base.tensor_files import read_npz, write_npz
from lockstep._onnx.graph import all_nodes, all_tensors
from lockstep._onnx.model import load_model, load_whole
from lockstep_proto._tensors import Array


def evaluate(model: Path, inputs: Path, outputs: Path, timeout_s: float, *, in_float64: bool = False) -> None:
    """Writes the file `outputs`, or raises BackendFailure."""
    arguments = {"model": model, "inputs": inputs, "outputs": outputs, "in_float64": in_float64}
    call_isolated(f"{__name__}:_evaluate_here", arguments, timeout_s)


def _widened(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def _widen(model: onnx.ModelProto) -> None:
    """Turns every float of the model into a float64."""
    narrow = (TensorProto.FLOAT, TensorProto.FLOAT16)
    for tensor in (tensor for tensor in all_tensors(model) if tensor.data_type in narrow):
        tensor.CopyFrom(onnx.numpy_helper.from_array(_widened(onnx.numpy_helper.to_array(tensor)), tensor.name))
    for one in (one for node in all_nodes(model) for one in node.attribute):
        if one.name in ("to", "dtype") and one.i in narrow:
            one.i = TensorProto.DOUBLE


def _evaluate_here(model: str, inputs: str, outputs: str, in_float64: bool) -> None:
    from onnx.reference import ReferenceEvaluator

    whole = load_whole(load_model(Path(model)))
    given = read_npz(Path(inputs), "inputs")
    if in_float64:
        _widen(whole)
        given = {name: _widened(array) for name, array in given.items()}
    evaluator = ReferenceEvaluator(whole)
    results = dict(zip(evaluator.output_names, map(np.asarray, evaluator.run(None, given)), strict=True))
    try:
        write_npz(Path(outputs), results)
    except Exception:
        Path(outputs).unlink(missing_ok=True)
        raise
