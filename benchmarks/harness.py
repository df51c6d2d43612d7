"""Measures the harness itself: `.venv/bin/python benchmarks/harness.py [FIGURE...]`, on a machine that is idle.

docs/reference/figures.md holds the results. It exits 1 if a figure misses its target.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from targets import Figure, parse_with_figures, print_figures

from lockstep._base.progress import Progress, Update
from lockstep._config.specs import CaseSpec, RunSettings
from lockstep._engines.backends import parse_backend
from lockstep._runtime.launchers.local import LocalLauncher
from lockstep._runtime.pool import ServicePool
from lockstep._workflows.run import Plan, run_plan
from lockstep_common.host import describe_host
from lockstep_common.topology import cpus_for
from lockstep_services.engine_api.timing import time_calls

ENGINES = ("onnxruntime", "pytorch", "tvm", "tvm-lockstep", "megengine")
HERE = Path(__file__).absolute().parent
LOCKSTEP = [sys.executable, "-m", "lockstep"]
# Busy for 50 to 500 ms, then idle for as long again or longer.
BURSTS = """
import os, random, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
while True:
    until = time.monotonic() + random.uniform(0.05, 0.5)
    while time.monotonic() < until: pass
    time.sleep(random.uniform(0.05, 1))
"""

# What was measured, and whether it meets the target.


def save_chain(path: str, layers: int) -> str:
    """Equal layers, so that 11 of them are 10% more work than 10.

    Each one shuffles the columns and the last restores their order, so chains of any length agree.
    """
    random, identity = np.random.default_rng(0), np.eye(256, dtype=np.float32)
    orders = [np.arange(256), *(random.permutation(256) for _ in range(layers - 1)), np.arange(256)]
    weights = [
        onnx.numpy_helper.from_array(identity[before][:, after], f"w{index}")
        for index, (before, after) in enumerate(itertools.pairwise(orders))
    ]
    names = ["x", *(f"t{index}" for index in range(layers - 1)), "y"]
    nodes = [onnx.helper.make_node("MatMul", [names[i], f"w{i}"], [names[i + 1]]) for i in range(layers)]
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [192, 256]) for name in "xy")
    graph = onnx.helper.make_graph(nodes, "chain", [x], [y], weights)
    onnx.save(onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)]), path)
    return path


def run(*arguments: str) -> dict[str, Any]:
    command = [*LOCKSTEP, "run", *arguments, "--launcher", "local", "--out", "out", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode > 1:
        sys.exit(done.stderr + done.stdout[-2000:])
    case: dict[str, Any] = json.loads(done.stdout)["cases"][0]
    return case


@contextlib.contextmanager
def beside(command: Sequence[str], **settings: Any) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(command, text=True, **settings) as process:
        try:
            yield process
        finally:
            process.kill()


def verdicts(second: str, options: argparse.Namespace) -> tuple[Counter[str], str]:
    cases = [run(save_chain("10.onnx", 10), "-b", "onnxruntime", "-b", second) for _ in range(options.runs)]
    found = [case["results"][1]["vs_reference"] for case in cases]
    counts, ratios = Counter(one["verdict"] for one in found), [one["ratio"] for one in found]
    warned = sum(any("other load took" in warning for warning in case["warnings"]) for case in cases)
    return counts, f"{dict(counts)}, ratios {min(ratios):.3f} to {max(ratios):.3f}, {warned} warned of other load"


def same(options: argparse.Namespace) -> Iterator[Figure]:
    counts, text = verdicts("onnxruntime", options)
    yield text, counts["faster"] + counts["slower"] <= options.runs / 20


def bursty(options: argparse.Namespace) -> Iterator[Figure]:
    with beside([sys.executable, "-c", BURSTS]):
        yield from same(options)


def slower(options: argparse.Namespace) -> Iterator[Figure]:
    counts, text = verdicts(f"onnxruntime:model={save_chain('11.onnx', 11)}", options)
    yield text, counts["slower"] >= 0.9 * options.runs


class _BetweenRounds(Progress):
    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__(quiet=True)
        self._action = action

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[Update]:
        yield lambda detail, _: self._action() if detail == "timing" else None


def _reported_by_bare(engine: str, launcher: str, model: str, command: Sequence[str]) -> float:
    """The machine drifts by far more than 3%, so the bare loop runs between the rounds of a real run."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with beside(command, **pipes) as loop:
        assert loop.stdin and loop.stdout
        next(line for line in loop.stdout if line == "ready\n")
        loop.send_signal(signal.SIGSTOP)
        bare_ms = []

        def burst() -> None:
            assert loop.stdin and loop.stdout
            loop.send_signal(signal.SIGCONT)
            print(file=loop.stdin, flush=True)
            bare_ms.append(float(loop.stdout.readline()))
            loop.send_signal(signal.SIGSTOP)

        spec = CaseSpec.of(model, backends=(parse_backend(engine),), max_time_s=4)
        report = run_plan(Plan([spec], RunSettings(launcher)), None, _BetweenRounds(burst), lambda _: None)
    latency = report.cases[0].results[0].latency_ms
    assert latency, report.cases[0].results[0].message
    return latency.median / statistics.median(bare_ms)


def bare(options: argparse.Namespace) -> Iterator[Figure]:
    model, cpus = save_chain("10.onnx", 10), ",".join(map(str, cpus_for(describe_host()["cores"])))
    for engine in options.engines:
        python = LocalLauncher(Progress()).build(parse_backend(engine))
        loop = [python, str(HERE / "bare_loop.py"), engine, model, cpus, str(Path(engine).absolute())]
        subprocess.run(loop, input=b"", capture_output=True, check=True)  # compiles
        for launcher in options.launchers:
            found = [_reported_by_bare(engine, launcher, model, loop) for _ in range(options.pairs)]
            ratio = statistics.median(found)
            yield f"{engine}, {launcher}: {ratio:.3f} ({min(found):.2f} to {max(found):.2f})", 0.97 <= ratio <= 1.03


def overhead(_: argparse.Namespace) -> Iterator[Figure]:
    """All that the loop costs for each call of nothing, inside the timed region and outside it."""
    began = time.perf_counter()
    samples = time_calls(lambda: None, 200_000, 1)
    whole_us = (time.perf_counter() - began) / len(samples) * 1e6
    yield f"{whole_us:.2f} µs a call, of which {1000 * statistics.median(samples):.2f} µs is timed", whole_us < 2


def _cpu_seconds(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task")
    own = sum(int((task / "schedstat").read_text().split()[0]) for task in tasks.iterdir()) / 1e9
    children = [int(child) for task in tasks.iterdir() for child in (task / "children").read_text().split()]
    return own + sum(map(_cpu_seconds, children))


def waiting(options: argparse.Namespace) -> Iterator[Figure]:
    """A service and its worker, in the 5 s that follow a turn."""
    from lockstep._onnx.model import load_model
    from lockstep._runtime.session import Session

    model, inputs = load_model(Path(save_chain("10.onnx", 10))), {"x": np.ones((192, 256), np.float32)}
    for engine in options.engines:
        with contextlib.closing(ServicePool(RunSettings("local", 300), Progress(quiet=True))) as services:
            backend = parse_backend(engine)
            Session(services.client_for(backend), backend, model.onnx, inputs).measure(samples=20, calls_per_sample=1)
            [service] = map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split())
            before = _cpu_seconds(service)
            time.sleep(5)
            share = (_cpu_seconds(service) - before) / 5
        yield f"{engine}: {share:.2%} of a CPU", share < 0.01


FIGURES: dict[str, Callable[[argparse.Namespace], Iterator[Figure]]] = {
    figure.__name__: figure for figure in (same, bursty, slower, bare, overhead, waiting)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--pairs", type=int, default=9)
    parser.add_argument("--engines", nargs="+", default=ENGINES)
    parser.add_argument("--launchers", nargs="+", default=["local", "docker"])
    options = parse_with_figures(parser, FIGURES)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return print_figures(options.figures, lambda name: FIGURES[name](options))


if __name__ == "__main__":
    sys.exit(main())
