"""Runs ONNX's reference evaluator in a process of its own, since it is slow and can run out of memory."""

import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from lockstep._base.errors import BackendFailure
from lockstep._base.tensor_files import read_npz, write_npz
from lockstep._onnx.graph import all_nodes, all_tensors
from lockstep._onnx.model import load_model, load_whole
from lockstep_proto._tensors import Array


def evaluate(model: Path, inputs: Path, outputs: Path, timeout_s: float, *, in_float64: bool = False) -> None:
    """Writes the file `outputs`, or raises BackendFailure."""
    command = [sys.executable, "-P", "-m", __name__, *(str(path.absolute()) for path in (model, inputs, outputs))]
    command += ["float64"] if in_float64 else []
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout_s, check=False)
    except subprocess.TimeoutExpired:
        raise BackendFailure("timeout", f"it took more than {timeout_s:g} s") from None
    if done.returncode:
        raise BackendFailure("error", done.stderr.strip().partition("\n")[0][:300] or "its process died")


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


def _main(model: Path, inputs: Path, outputs: Path, *, in_float64: bool) -> None:
    from onnx.reference import ReferenceEvaluator

    warnings.simplefilter("ignore")
    try:
        whole, given = load_whole(load_model(model)), read_npz(inputs, "inputs")
        if in_float64:
            _widen(whole)
            given = {name: _widened(array) for name, array in given.items()}
        evaluator = ReferenceEvaluator(whole)
        results = evaluator.run(None, given)
        write_npz(outputs, {name: np.asarray(x) for name, x in zip(evaluator.output_names, results, strict=True)})
    except Exception as error:
        outputs.unlink(missing_ok=True)
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:4]), in_float64=len(sys.argv) > 4)
