"""Our importers against the engines' own calls: `.venv/bin/python benchmarks/bare_api.py`, on a machine that is idle.

For each case of `suite ops`, the adapter takes turns in one process with the call that the engine's users would write.
docs/reference/figures.md holds the results. It exits 1 if an importer takes over 1.25 times as long.
"""

import io
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from bare_loop import prepare

_CASES = ("conv3x3", "conv1x1", "depthwise", "matmul", "attention", "layernorm", "softmax")
_MOST_RATIO, _ROUNDS, _CALLS_A_TURN = 1.25, 40, 9


def _torch(case: str, inputs: list[Any], weights: list[Any]) -> list[Callable[[], object]]:
    import torch
    from torch.nn import functional as F

    (x, *others), held = map(torch.tensor, inputs), [*map(torch.tensor, weights)]
    rows = held[0].t().contiguous() if case == "matmul" else None
    calls = {
        "matmul": lambda: F.linear(x, rows),
        "attention": lambda: torch.softmax(x @ others[0].transpose(2, 3) * held[0], -1) @ others[1],
        "layernorm": lambda: F.layer_norm(x, held[0].shape, *held),
        "softmax": lambda: torch.softmax(x, -1),
    }
    return [calls.get(case, lambda: F.conv2d(x, *held, 1, held[0].shape[2] // 2, 1, x.shape[1] // held[0].shape[1]))]


def _megengine(case: str, inputs: list[Any], weights: list[Any]) -> list[Callable[[], object]]:
    """Returns the dumped graph's call in each layout, since a user would keep the faster."""
    import megengine
    import megengine.functional as F

    from lockstep_services.engines.megengine.executable import Executable

    held = [*map(megengine.Tensor, weights)]

    def convolution(x: Any) -> Any:
        groups = x.shape[1] // held[0].shape[1]
        filters = held[0].reshape(groups, 1, *held[0].shape[1:]) if groups > 1 else held[0]
        return F.conv2d(x, filters, held[1].reshape(1, -1, 1, 1), padding=held[0].shape[2] // 2, groups=groups)

    calls = {
        "matmul": lambda x: F.matmul(x, held[0]),
        "attention": lambda q, k, v: F.matmul(F.softmax(F.matmul(q, k, transpose_b=True) * held[0], -1), v),
        "layernorm": lambda x: F.layer_norm(x, held[0].shape, True, *held),
        "softmax": lambda x: F.softmax(x, -1),
    }
    traced = megengine.jit.trace(calls.get(case, convolution), symbolic=True, capture_as_const=True)
    traced(*map(megengine.Tensor, inputs))
    feeds, dumped = {f"x{index}": array for index, array in enumerate(inputs)}, io.BytesIO()
    traced.dump(dumped, arg_names=[*feeds], optimize_for_inference=False)
    Path("bare.mge").write_bytes(dumped.getvalue())
    usual = ["optimize-for-inference", "fuse-conv-bias-nonlinearity", "weight-preprocess"]
    has_blocks = case not in calls and "sse4a" not in Path("/proc/cpuinfo").read_text()
    graphs = [Executable(Path("bare.mge"), slice(None), usual + more) for more in [[], ["nchw88"]][: 1 + has_blocks]]
    for graph in graphs:
        graph.load(feeds)
    return [graph.run for graph in graphs]


def _compare(engine: str, case: str, path: str) -> int:
    graph, random = onnx.load(path).graph, np.random.default_rng(0)
    shapes = {one.name: [size.dim_value or 1 for size in one.type.tensor_type.shape.dim] for one in graph.input}
    inputs = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    ours = prepare(engine, path, inputs, sorted(os.sched_getaffinity(0)), str(Path(engine, case).absolute())).run
    weights = [onnx.numpy_helper.to_array(one).copy() for one in graph.initializer]
    calls = [ours, *(_torch if engine == "pytorch" else _megengine)(case, [*inputs.values()], weights)]
    times = np.zeros((_ROUNDS, len(calls)))
    for row in times:
        for index in random.permutation(len(calls)):
            row[index] = statistics.median(timeit.repeat(calls[index], number=1, repeat=_CALLS_A_TURN))
    ratio = np.median(times[:, :1] / times[:, 1:], axis=0).max()
    print(f"{engine}, {case}: {1000 * np.median(times[:, 0]):.3g} ms, {ratio:.2f} times the bare call's", flush=True)
    return int(ratio > _MOST_RATIO)


def main() -> int:
    from lockstep._base.progress import Progress
    from lockstep._engines.backends import parse_backend
    from lockstep._models.sources import generated
    from lockstep._runtime.launchers.local import LocalLauncher

    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        for engine in ("pytorch", "megengine"):
            python = LocalLauncher(Progress()).build(parse_backend(engine))
            for case in _CASES:
                command = [python, Path(__file__).absolute(), engine, case, generated(case, {}).path]
                missed |= subprocess.run(command, cwd=folder, check=False).returncode != 0
    return missed


if __name__ == "__main__":
    sys.exit(_compare(*sys.argv[1:]) if sys.argv[1:] else main())
