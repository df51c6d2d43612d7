"""Whether `layers` finds a planted slowdown: `.venv/bin/python benchmarks/layers.py [MODEL...]`, when idle.

Each run picks another convolution or matmul, and makes a copy of the model that computes it three times.
docs/reference/figures.md holds the results. It exits 1 if a figure misses its target.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec, RunSettings
from lockstep._models.fetching import fetch_model
from lockstep._runtime.pool import ServicePool
from lockstep._schema.files import read_report

_MODELS = {"resnet-50": "hf:microsoft/resnet-50", "minilm": "hf:Xenova/all-MiniLM-L6-v2"}
_MOST_S = 180


def _plant(model: onnx.ModelProto, seed: int) -> str:
    """Splits one product into three whose weights add up to its own, and returns the name of its node."""
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    products = [node for node in graph.node if node.op_type in ("Conv", "MatMul") and node.input[1] in weights]
    node = random.Random(seed).choice(products)
    whole, result, place = to_array(weights[node.input[1]]), node.output[0], [*graph.node].index(node)
    # The shares differ, or an engine would notice that two of the products are the same.
    graph.initializer.extend(from_array(whole * share, f"share{n}") for n, share in enumerate((0.5, 0.125, 0.375)))
    node.input[1], node.output[0] = "share0", "part0"
    added = [make_node(node.op_type, [node.input[0], f"share{n}"], [f"part{n}"]) for n in (1, 2)]
    for one in added:
        one.attribute.extend(node.attribute)
    for one in reversed([*added, make_node("Sum", ["part0", "part1", "part2"], [result])]):
        graph.node.insert(place + 1, one)
    return node.name


def _is_found(source: Path, seed: int, folder: Path) -> tuple[bool, float]:
    model, out = onnx.load(source), folder / str(seed)
    planted = _plant(model, seed)
    onnx.save(model, folder / "slow.onnx")
    backends = ["-b", "onnxruntime", "-b", f"slow=onnxruntime:model={folder / 'slow.onnx'}"]
    command = [sys.executable, "-m", "lockstep", "layers", str(source), *backends, "--launcher", "local"]
    began = time.monotonic()
    subprocess.run([*command, "--out", str(out)], capture_output=True, check=True)
    seconds, found = time.monotonic() - began, read_report(out).layers
    assert found
    first, second = found.rows[:2]
    figures = f"{first.difference_ms:+.2f} ms against {second.difference_ms:+.2f} for the next"
    print(f"planted in {planted}, first is {first.nodes}: {figures}, in {seconds:.0f} s", flush=True)
    return first.nodes == [planted], seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*_MODELS], help=" or ".join(_MODELS))
    parser.add_argument("--runs", type=int, default=10)
    options, missed = parser.parse_args(), False
    for name in options.models:
        pool = ServicePool(RunSettings(launcher="local"), Progress())
        source = fetch_model(CaseSpec.of(_MODELS[name]), pool, pool.progress)
        pool.close()
        path = source.model.files[0].path if source.model else source.path
        with tempfile.TemporaryDirectory() as folder:
            hits, seconds = zip(*(_is_found(path, seed, Path(folder)) for seed in range(options.runs)), strict=True)
        print(f"{name}: first in {sum(hits)} of {len(hits)} runs, and the longest took {max(seconds):.0f} s")
        missed |= not all(hits) or max(seconds) > _MOST_S
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
