"""Builds and times one kernel. Each trial is a forked process, which has TVM imported already and can be killed."""

import json
import os
import select
import signal
import statistics
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from lockstep_services.engine_api.adapter import Unavailable, last_line
from lockstep_services.engines.tvm.compiler import compile_with_schedules
from lockstep_services.engines.tvm.cpu import Tile
from lockstep_services.engines.tvm.devices import DeviceSession
from lockstep_services.engines.tvm.targets import Target
from lockstep_services.engines.tvm.tasks import Task
from lockstep_services.engines.tvm.tuning.modules import input_shape, module_of
from lockstep_services.engines.tvm.virtual_machine import open_vm

_TURN_MS = 4
_ROUNDS = 5
# A tile that seems to win is timed for longer, or the luckiest of many would be taken for the best.
_CONFIRMATION_ROUNDS = 21


def _library(task: Task, tile: Tile, target: Target, folder: Path) -> Path:
    if not (path := folder / "-".join(map(str, (*astuple(tile), target.library)))).exists():
        partial = folder / f"partial-{target.library}"
        if failures := compile_with_schedules(module_of(task), partial, target, {task.name: tile}).failures:
            raise ValueError(failures[0][1])
        partial.rename(path)
    return path


def time_tile(task: Task, tile: Tile, target: Target, session: DeviceSession, folder: Path) -> dict[str, Any]:
    """Returns a tile's time, and that time divided by the rules' tile's. `folder` keeps the task's libraries."""
    left, timers, results = np.random.default_rng(0).standard_normal(input_shape(task), np.float32), [], []
    for one in dict.fromkeys((task.tiles(target.cpu)[0], tile)):
        vm = open_vm(_library(task, one, target, folder), session)
        vm.load([left])
        vm.run()
        results += vm.outputs(1)
        timers.append((vm, min(max(round(_TURN_MS / vm.time(1, 1)[0]), 1), 2000)))
    if not np.linalg.norm(results[-1] - results[0]) <= 1e-5 * np.linalg.norm(results[0]):
        raise ValueError("it gives another result than the rules' tile")
    rounds: list[list[float]] = []
    while len(rounds) < _ROUNDS or (len(rounds) < _CONFIRMATION_ROUNDS and _relative(rounds) < 0.99):
        rounds.append([vm.time(1, calls)[0] for vm, calls in timers])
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
