"""A bare timing loop: `PYTHON bare_loop.py ENGINE MODEL CPUS CACHE` prints a median in ms for each line of input.

It runs in the engine's own environment. The adapter builds the model, so that the same code is timed.
"""

import importlib
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np


def prepare(engine: str, model: str, inputs: dict[str, Any], cpus: list[int], cache: str) -> Any:
    """Sets this process up as a worker is, and returns the adapter's runner with its inputs loaded."""
    os.sched_setaffinity(0, cpus)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("proto", "services")]
    from lockstep_services.worker.allocator import VARIABLES

    # The allocator reads these only as a process starts.
    if not VARIABLES.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, {**VARIABLES, **os.environ})
    from lockstep_services.engine_api.adapter import Job

    job = Job(Path(model), inputs, {}, {}, len(cpus), Path(cache), lambda _: None)
    package = importlib.import_module(f"lockstep_services.engines.{engine}")
    os.environ.update(package.environment(job) if hasattr(package, "environment") else {})
    runner = importlib.import_module(f"{package.__name__}.adapter").prepare(job)
    runner.load(inputs)
    return runner


def main(engine: str, model: str, cpu_list: str, cache: str) -> None:
    inputs = {"x": np.random.default_rng(0).standard_normal((192, 256), np.float32)}
    runner = prepare(engine, model, inputs, [int(cpu) for cpu in cpu_list.split(",")], cache)
    print("ready", flush=True)
    for _ in sys.stdin:
        for seconds in (0.05, 0.15):  # to warm up, and to measure
            samples, until = [], time.perf_counter() + seconds
            while (began := time.perf_counter()) < until:
                runner.run()
                samples.append(time.perf_counter() - began)
        print(1000 * statistics.median(samples), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
