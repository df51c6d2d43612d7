"""Builds and times one kernel. Each trial is a forked process, which has TVM imported already and can be killed."""

import json
import os
import select
import signal
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import te

from lockstep_services.engine_api.adapter import Unavailable, last_line
from lockstep_services.engines.tvm.cpu import Tile
from lockstep_services.engines.tvm.devices import DeviceSession
from lockstep_services.engines.tvm.schedules import schedule_function
from lockstep_services.engines.tvm.targets import Target
from lockstep_services.engines.tvm.tasks import Task

_TURN_MS = 4
_ROUNDS = 5
# A tile that seems to win is timed for longer, or the luckiest of many would be taken for the best.
_CONFIRMATION_ROUNDS = 21


def _library(task: Task, tile: Tile, target: Target, panels: tuple[int, ...], path: Path) -> Path:
    if not path.exists():
        operands = [te.placeholder(task.left), te.placeholder(panels)]
        function = te.create_prim_func([*operands, task.compute(operands[0], operands[1], tile)])
        module = tvm.IRModule({"kernel": schedule_function(function, target.cpu).with_attr("global_symbol", "kernel")})
        partial = path.with_stem("partial")
        tvm.compile(module, target.tvm_target).export_library(str(partial), fcompile=target.link)
        partial.rename(path)
    return path


def time_tile(task: Task, tile: Tile, target: Target, session: DeviceSession, folder: Path) -> dict[str, Any]:
    """Returns a tile's time, and that time divided by the rules' tile's. `folder` keeps the task's libraries."""
    random = np.random.default_rng(0)
    left, right = (random.standard_normal(shape, np.float32) for shape in (task.left, task.right))
    image, timers, results = session.tensor(left), [], []
    for one in dict.fromkeys((task.tiles(target.cpu)[0], tile)):
        panels = task.packed(right, one)
        name = f"{one.rows}-{one.columns}-{one.band_kb}-{one.unroll}-{target.library}"
        module = session.load(_library(task, one, target, panels.shape, folder / name))
        arguments = (image, session.tensor(panels), session.tensor(np.zeros(task.result, np.float32)))
        once_ms = 1000 * module.time_evaluator("kernel", session.device, number=1)(*arguments).mean
        timer = module.time_evaluator("kernel", session.device, number=min(max(round(_TURN_MS / once_ms), 1), 2000))
        timers.append((timer, arguments))
        results.append(arguments[2].numpy())
    if not np.linalg.norm(results[-1] - results[0]) <= 1e-5 * np.linalg.norm(results[0]):
        raise ValueError("it gives another result than the rules' tile")
    rounds: list[list[float]] = []
    while len(rounds) < _ROUNDS or (len(rounds) < _CONFIRMATION_ROUNDS and _relative(rounds) < 0.99):
        rounds.append([1000 * timer(*arguments).mean for timer, arguments in timers])
    return {"ms": statistics.median(times[-1] for times in rounds), "relative": _relative(rounds)}


def _relative(rounds: list[list[float]]) -> float:
    return statistics.median(times[-1] / times[0] for times in rounds)


def run_forked(trial: Callable[[Callable[[], None]], dict[str, Any]], timeout_s: float) -> dict[str, Any]:
    """Returns the trial's result, or an `error`.

    The timeout starts when the trial has its device and calls its argument.
    """
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            outcome = trial(lambda: print(file=os.fdopen(os.dup(writing), "w"), flush=True))
        except Exception as error:
            outcome = {"unavailable" if isinstance(error, Unavailable) else "error": last_line(error)[:300]}
        finally:
            os.write(writing, json.dumps(outcome).encode())
            os._exit(0)
    os.close(writing)
    try:
        if (answer := os.read(reading, 1 << 16)) == b"\n":
            if not select.select([reading], [], [], timeout_s)[0]:
                return {"error": f"no result within {timeout_s:g} s"}
            answer = os.read(reading, 1 << 16)
    finally:
        os.close(reading)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    found: dict[str, Any] = json.loads(answer) if answer.strip() else {"error": "it crashed"}
    if "unavailable" in found:
        raise Unavailable(found["unavailable"])
    return found
