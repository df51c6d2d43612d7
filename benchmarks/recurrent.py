"""Times recurrent layers on Lockstep's compiler: `.venv/bin/python benchmarks/recurrent.py`, on an idle machine.

Each model is one layer with random weights. It exits 1 if a figure misses its target.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from targets import Figure, parse_with_figures, print_figures

import lockstep

# Each has its steps, batch, hidden units and directions.
_SIZES = ((50, 1, 128, 2), (300, 1, 256, 1), (1000, 1, 64, 1), (100, 8, 256, 2), (100, 1, 512, 1))
_KINDS = {"LSTM": (4, {}), "GRU": (3, {"linear_before_reset": 1})}
_FEATURES, _MOST_TIME, _MOST_COMPILE_S = 80, 0.9, 15


def _save(path: Path, kind: str, steps: int, batch: int, hidden: int, directions: int) -> None:
    # New weights keep the compilation out of the cache.
    random, (gates, attributes) = np.random.default_rng(), _KINDS[kind]
    shapes = {"w": (gates * hidden, _FEATURES), "r": (gates * hidden, hidden), "b": (2 * gates * hidden,)}
    arrays = {name: random.uniform(-1, 1, (directions, *shape)) / hidden**0.5 for name, shape in shapes.items()}
    direction = "forward" if directions == 1 else "bidirectional"
    node = helper.make_node(kind, ["x", *shapes], ["y"], hidden_size=hidden, direction=direction, **attributes)
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [steps, batch, _FEATURES])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [steps, directions, batch, hidden])
    weights = [numpy_helper.from_array(np.float32(array), name) for name, array in arrays.items()]
    graph = helper.make_graph([node], kind, [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)


def _measure(kind: str) -> Iterator[Figure]:
    ratios = []
    for sizes in _SIZES:
        with tempfile.TemporaryDirectory() as folder:
            _save(model := Path(folder, "model.onnx"), kind, *sizes)
            backends = "tvm-lockstep", "onnxruntime", "openvino"
            [case] = lockstep.run(model, backends, max_time=3, launcher="local").cases
        ours, *peers = case.results
        ratios.append(1 / min(peer.vs_reference.ratio for peer in peers))
        title = "{} steps, batch {}, {} units, {} directions".format(*sizes)
        text = (
            f"{title}: {case.verdict}, {ratios[-1]:.2f} of the better peer's time, compiled in {ours.compile_s:.1f} s"
        )
        yield text, case.verdict == "agree" and ours.compile_s <= _MOST_COMPILE_S
    yield f"the geometric mean is {(mean := statistics.geometric_mean(ratios)):.2f}", mean <= _MOST_TIME


if __name__ == "__main__":
    sys.exit(print_figures(parse_with_figures(argparse.ArgumentParser(description=__doc__), _KINDS).figures, _measure))
