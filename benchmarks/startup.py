"""Measures how long short commands take: `.venv/bin/python benchmarks/startup.py [FIGURE...]`, on an idle machine.

docs/reference/figures.md holds the results. It exits 1 if a figure misses its target.
"""

import argparse
import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx
from targets import Figure, parse_with_figures, print_figures

import lockstep
from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec, RunSettings
from lockstep._models.fetching import backends_for, fetch_model
from lockstep._runner.backend_run import BackendRun
from lockstep._runtime.pool import ServicePool, expected_threads
from lockstep._workload.making import workload_for

RUN = [sys.executable, "-m", "lockstep", "run"]
TINY_TARGETS_S = {"local": 4, "docker": 6}


def save_tiny() -> str:
    weights = onnx.numpy_helper.from_array(np.random.default_rng(0).standard_normal((32, 32), np.float32) / 6, "w")
    nodes = [onnx.helper.make_node("MatMul", ["x", "w"], ["t"]), onnx.helper.make_node("Tanh", ["t"], ["y"])]
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 32]) for name in "xy")
    graph, opsets = onnx.helper.make_graph(nodes, "tiny", [x], [y], [weights]), [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, ir_version=8, opset_imports=opsets), "tiny.onnx")
    return "tiny.onnx"


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _medians_s(commands: Sequence[Sequence[str]], runs: int) -> list[float]:
    """Runs the commands in turn, after one round that fills the caches."""

    def wall_s(command: Sequence[str]) -> float:
        return _seconds(lambda: subprocess.run(command, capture_output=True, check=True))

    _, *rounds = ([*map(wall_s, commands)] for _ in range(runs + 1))
    return [*map(statistics.median, zip(*rounds, strict=True))]


def tiny(options: argparse.Namespace) -> Iterator[Figure]:
    """A tiny model on the default engines, with warm caches."""
    for launcher in options.launchers:
        [seconds] = _medians_s([[*RUN, save_tiny(), "--launcher", launcher, "--iterations", "20"]], options.runs)
        yield f"{launcher}: {seconds:.2f} s", seconds <= TINY_TARGETS_S[launcher]


def further_call(options: argparse.Namespace) -> Iterator[Figure]:
    """The same from Python, on services that an earlier call has started."""
    for launcher in options.launchers:
        call = functools.partial(lockstep.run, save_tiny(), launcher=launcher, iterations=20)
        with lockstep.keep_services():
            call()
            seconds = statistics.median(_seconds(call) for _ in range(options.runs))
        yield f"{launcher}: {seconds:.2f} s", seconds <= 1


def renewal(options: argparse.Namespace) -> Iterator[Figure]:
    """Replacing the worker of a tiny model, with the checks of the old and the new worker's outputs."""
    spec, progress = CaseSpec.of(save_tiny()), Progress(quiet=True)
    with contextlib.closing(ServicePool(RunSettings("local"), progress)) as services:
        workload = workload_for(spec, fetch_model(spec, services, progress), services)
        for backend in backends_for(spec):
            run = BackendRun(backend, "local", services.client_for(backend), workload)
            run.prepare(expected_threads(spec), lambda _: None)
            seconds = statistics.median(_seconds(run.renew) for _ in range(options.runs))
            yield f"{backend.label}: {run.failure or f'{seconds:.2f} s'}", run.is_running and seconds <= 0.5


def polygraphy(options: argparse.Namespace) -> Iterator[Figure]:
    """Our wall time divided by Polygraphy's, for 3 + 20 calls of ResNet-50 on ONNX Runtime."""
    if not shutil.which(options.polygraphy):
        sys.exit("install polygraphy and the pinned onnxruntime in an environment, and name it with --polygraphy")
    with contextlib.closing(ServicePool(RunSettings("local", 900), Progress())) as services:
        model = str(fetch_model(CaseSpec.of("hf:microsoft/resnet-50"), services, Progress()).path)
    commands = [
        [*RUN, model, "-b", "onnxruntime", "--launcher", "local", "--warmup", "3", "--iterations", "20"],
        [options.polygraphy, "run", model, "--onnxrt", "--warm-up", "3", "--iters", "20", "--sequential-runners"],
    ]
    ours, theirs = _medians_s(commands, options.runs)
    yield f"{ours:.2f} s ÷ {theirs:.2f} s = {ours / theirs:.2f}", ours / theirs <= 1.25


FIGURES: dict[str, Callable[[argparse.Namespace], Iterator[Figure]]] = {
    figure.__name__: figure for figure in (tiny, further_call, renewal, polygraphy)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--launchers", nargs="+", choices=TINY_TARGETS_S, default=[*TINY_TARGETS_S])
    parser.add_argument("--polygraphy", default="polygraphy", help="the command, with its absolute path if need be")
    options = parse_with_figures(parser, FIGURES)
    # An installed package has its bytecode, as Polygraphy has here. A checkout gets its own in the first round.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return print_figures(options.figures, lambda name: FIGURES[name](options))


if __name__ == "__main__":
    sys.exit(main())
