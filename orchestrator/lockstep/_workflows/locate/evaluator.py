"""Runs ONNX's reference evaluator in a process of its own, since it is slow and can run out of memory."""

import subprocess
import sys
import warnings
from pathlib import Path

from lockstep._base.errors import BackendFailure
from lockstep._base.tensor_files import read_npz, write_npz


def evaluate(model: Path, inputs: Path, outputs: Path, timeout_s: float) -> None:
    """Writes the file `outputs`, or raises BackendFailure."""
    command = [sys.executable, "-P", "-m", __name__, *(str(path.absolute()) for path in (model, inputs, outputs))]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout_s, check=False)
    except subprocess.TimeoutExpired:
        raise BackendFailure("timeout", f"it took more than {timeout_s:g} s") from None
    if done.returncode:
        raise BackendFailure("error", done.stderr.strip().partition("\n")[0][:300] or "its process died")


def _main(model: Path, inputs: Path, outputs: Path) -> None:
    import numpy as np
    import onnx
    from onnx.reference import ReferenceEvaluator

    warnings.simplefilter("ignore")
    try:
        evaluator = ReferenceEvaluator(onnx.load(model))
        results = evaluator.run(None, read_npz(inputs, "inputs"))
        write_npz(outputs, {name: np.asarray(x) for name, x in zip(evaluator.output_names, results, strict=True)})
    except Exception as error:
        outputs.unlink(missing_ok=True)
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
