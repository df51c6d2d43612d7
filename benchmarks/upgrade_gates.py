"""Plants rises in memory, load time and speed, and counts how often the gates fail them.

Run `.venv/bin/python benchmarks/upgrade_gates.py` on a machine that is idle. Each rise is real work on ONNX Runtime:
further layers that multiply by the identity, and so leave the outputs as they are. It exits 1 if a figure misses its
target.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from targets import Figure, parse_with_figures, print_figures

_WIDTH = 1024
# With these many layers, the second model takes about 20% more memory, and the third 20% longer to load.
_LAYERS = {"old": 10, "memory": 15, "load": 12}
_LIMITS = ["--max-memory-rise", "10", "--max-load-rise", "10"]


def _chain(layers: int, rows: int = 1) -> str:
    # ONNX Runtime keeps equal weights only once, so each differs by too little to move a result.
    arrays = (np.float32(np.eye(_WIDTH) + np.eye(_WIDTH, k=index + 1) * 1e-20) for index in range(layers))
    weights = [numpy_helper.from_array(array, f"w{index}") for index, array in enumerate(arrays)]
    nodes = [helper.make_node("MatMul", [f"x{index}", f"w{index}"], [f"x{index + 1}"]) for index in range(layers)]
    nodes.append(helper.make_node("Tanh", [f"x{layers}"], ["y"]))
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [rows, _WIDTH]) for name in ("x0", "y"))
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    path = f"{layers}x{rows}.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)
    return path


def _lockstep(*arguments: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "lockstep", *arguments, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)


def _run(*arguments: str) -> dict[str, Any]:
    return _lockstep("run", *arguments, "--quick", "--launcher", "local")


def _costs(runs: int) -> Iterator[Figure]:
    models = {label: _chain(layers) for label, layers in {**_LAYERS, "same": _LAYERS["old"]}.items()}
    backends = [f"-b{label}=onnxruntime:model={path}" for label, path in models.items()]
    cases = [_run(models["old"], *backends, *_LIMITS, "--max-time", "2")["cases"][0] for _ in range(runs)]

    def count(label: str, kind: str, *costs: str) -> int:
        said = [[x for x in case["diagnostics"] if (x["kind"], x["backends"]) == (kind, [label])] for case in cases]
        return sum(any(one["facts"]["cost"] in costs for one in some) for some in said)

    for label, cost in (("memory", "peak memory"), ("load", "load time")):
        ratios = [x[f"{label}_ratio"]["ratio"] for case in cases for x in case["results"] if x["label"] == label]
        failed, rise = count(label, "cost_rise", cost), statistics.median(ratios) - 1
        yield f"a rise of {rise:.0%} in {cost} fails its gate in {failed} of {runs} runs", failed >= 0.95 * runs
    failed, open_ = (count("same", kind, "peak memory", "load time") for kind in ("cost_rise", "open_cost_rise"))
    yield f"an unchanged backend fails in {failed} of {runs} runs, and is undecided in {open_}", failed <= 0.05 * runs


def _against(runs: int) -> Iterator[Figure]:
    old, new = (_chain(layers, rows=64) for layers in (10, 11))
    _run(old, f"-bmine=onnxruntime:model={old}", "--max-time", "2", "--out", "old")
    by_compare = by_against = 0
    for _ in range(runs):
        later = old, f"-bmine=onnxruntime:model={new}"
        _run(*later, "--max-time", "2", "--out", "new")
        by_compare += _lockstep("compare", "old", "new", "--max-slowdown", "5")["exit_code"] == 1
        by_against += _run(*later, "--against", "old", "--max-slowdown", "5")["exit_code"] == 1
    text = f"10% more work fails --max-slowdown 5 in {by_against} of {runs} runs, and with compare in {by_compare}"
    yield text, by_against >= 0.9 * runs


def main() -> int:
    figures = {"costs": _costs, "against": _against}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    options = parse_with_figures(parser, figures)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(Path(folder)):
        return print_figures(options.figures, lambda name: figures[name](options.runs))


if __name__ == "__main__":
    sys.exit(main())
