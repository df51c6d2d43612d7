"""Our load against bare processes and MLPerf's LoadGen: `.venv/bin/python benchmarks/load_generator.py`, when idle.

Install `mlcommons-loadgen==6.0.17` first. Each CPU runs one instance of a matmul of about 1 ms on ONNX Runtime.
docs/reference/figures.md holds the results. It exits 1 if Lockstep reaches under 95% of the bare processes' rate.
"""

import contextlib
import os
import re
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

_SIZES, _ROUNDS, _CALLS, _REQUESTS, _SERVER_ROUNDS = {"m": 96, "k": 768, "n": 768}, 60, 150, 1000, 25
_ID = struct.Struct("Q")


def _bare_process(model: str, cpu: str, mode: str) -> None:
    """Reads numbers, each of which is a count of calls or else the id of a request, and answers each with a number."""
    os.sched_setaffinity(0, [int(cpu)])
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_free_dimension_override_by_name("batch", 1)
    session, inputs = onnxruntime.InferenceSession(model, options), _input_sets()
    while data := os.read(0, _ID.size):
        began = time.perf_counter_ns()
        for call in range(_ID.unpack(data)[0] if mode == "count" else 1):
            session.run(None, inputs[call % len(inputs)])
        os.write(1, _ID.pack(time.perf_counter_ns() - began) if mode == "count" else data)


def _input_sets() -> list[dict[str, Any]]:
    shape = (3, 1, _SIZES["m"], _SIZES["k"])
    return [{"x": one} for one in np.random.default_rng(0).standard_normal(shape, np.float32)]


@contextlib.contextmanager
def _bare(python: Path, model: Path, mode: str) -> Iterator[tuple[int, int]]:
    """Yields the two pipes that the processes share."""
    (their_in, ours_out), (ours_in, their_out) = os.pipe(), os.pipe()
    commands = ([python, __file__, model, str(cpu), mode] for cpu in os.sched_getaffinity(0))
    processes = [subprocess.Popen(command, stdin=their_in, stdout=their_out) for command in commands]
    try:
        yield ours_out, ours_in
    finally:
        os.close(ours_out)
        for process in processes:
            process.wait()


def _bare_rate(pipes: tuple[int, int], count: int) -> float:
    os.write(pipes[0], _ID.pack(_CALLS) * count)
    return sum(_CALLS * 1e9 / _ID.unpack(os.read(pipes[1], _ID.size))[0] for _ in range(count))


def _complete(answers: int) -> None:
    import mlperf_loadgen as loadgen

    while data := os.read(answers, 512 * _ID.size):
        loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(one, 0, 0) for [one] in _ID.iter_unpack(data)])


def _under_loadgen(requests: int, scenario: str, rate: float, seed: int, *figures: str) -> list[float]:
    import mlperf_loadgen as loadgen

    settings, logs = loadgen.TestSettings(), loadgen.LogSettings()
    settings.scenario, settings.mode = getattr(loadgen.TestScenario, scenario), loadgen.TestMode.PerformanceOnly
    settings.server_target_qps = settings.offline_expected_qps = rate
    settings.min_query_count = settings.max_query_count = _REQUESTS if scenario == "Server" else 2 * _CALLS
    settings.schedule_rng_seed = seed
    settings.min_duration_ms, logs.enable_trace, logs.log_output.copy_summary_to_stdout = 1, False, False

    def issue(samples: list[Any]) -> None:
        os.write(requests, b"".join(_ID.pack(one.id) for one in samples))

    system = loadgen.ConstructSUT(issue, lambda: None)
    library = loadgen.ConstructQSL(3, 3, lambda _: None, lambda _: None)
    with tempfile.TemporaryDirectory() as folder:
        logs.log_output.outdir = folder
        loadgen.StartTestWithLogSettings(system, library, settings, logs)
        summary = Path(folder, "mlperf_log_summary.txt").read_text()
    loadgen.DestroyQSL(library)
    loadgen.DestroySUT(system)
    return [float(re.findall(rf"{figure}[^:]*: *([0-9.]+)", summary)[0]) for figure in figures]


def main() -> int:
    from lockstep._base.progress import Progress
    from lockstep._config.specs import RunSettings
    from lockstep._engines.backends import parse_backend
    from lockstep._models.sources import generated
    from lockstep._onnx.model import load_model
    from lockstep._runtime.launchers.local import LocalLauncher
    from lockstep._runtime.pool import ServicePool
    from lockstep._runtime.session import Session, serve_together
    from lockstep._stats.queueing import arrivals_ms

    backend, model, sets = parse_backend("onnxruntime"), generated("matmul", _SIZES).path, _input_sets()
    python, count = LocalLauncher(Progress()).build(backend), len(os.sched_getaffinity(0))
    with (
        contextlib.closing(ServicePool(RunSettings(launcher="local"), Progress())) as pool,
        _bare(python, model, "count") as counting,
        _bare(python, model, "requests") as (requests, answers),
    ):
        threading.Thread(target=_complete, args=[answers], daemon=True).start()
        fields: dict[str, Any] = {"threads": 1, "instances": count, "dims": {"batch": 1}}
        client, artifact = pool.client_for(backend), load_model(model).onnx
        sessions = [Session(client, backend, artifact, sets[0], instance=one, **fields) for one in range(count)]

        def our_rate() -> float:
            found = serve_together(sessions, sets, sends_inputs=True, calls=_CALLS, discard=1)
            return sum(1000 * _CALLS / one.end_ms for one in found)

        def latency_ratios(load: float, seed: int) -> Any:
            """Returns LoadGen's p50 and p99 ÷ ours. The rate follows the machine's speed, which drifts."""
            rate = load * _bare_rate(counting, count)
            found = serve_together(
                sessions, sets, sends_inputs=True, arrivals_ms=arrivals_ms(rate, _REQUESTS, 1e3, seed)
            )
            ours_ns = 1e6 * np.percentile([ms for one in found for ms in one.latencies_ms], [50, 99])
            return _under_loadgen(requests, "Server", rate, seed, "50.00", "99.00") / ours_ns

        def rates_of_a_round() -> list[float]:
            offline = _under_loadgen(requests, "Offline", 1, 0, "Samples per second")
            return [_bare_rate(counting, count), our_rate(), *offline]

        rates = np.array([rates_of_a_round() for _ in range(_ROUNDS)])
        capacity, (ours, theirs) = float(np.median(rates[:, 0])), np.median(rates[:, 1:] / rates[:, :1], axis=0)
        print(f"bare processes: {capacity:.0f} calls a second, {1000 * count / capacity:.2f} ms each")
        print(f"with a full queue, Lockstep reaches {ours:.1%} of that, and LoadGen {theirs:.1%}", flush=True)
        for load in (0.3, 0.6, 0.8):
            ratios = np.array([latency_ratios(load, seed) for seed in range(_SERVER_ROUNDS)])
            for name, each in zip(("p50", "p99"), ratios.T, strict=True):
                higher = f"higher in {(each > 1).sum()} of {len(each)} rounds"
                print(f"at {load:.0%} load, LoadGen's {name} is {np.median(each):.2f} times ours, {higher}", flush=True)
    return int(ours < 0.95)


if __name__ == "__main__":
    sys.exit(_bare_process(*sys.argv[1:]) if sys.argv[1:] else main())
