"""Builds and times one kernel."""

import statistics
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from lockstep_services.engines.tvm.devices import DeviceSession
from lockstep_services.engines.tvm.targets import Target
from lockstep_services.engines.tvm.virtual_machine import open_vm
from lockstep_services.engines.tvm_lockstep.compiler import compile_kernels
from lockstep_services.engines.tvm_lockstep.tasks import Task
from lockstep_services.engines.tvm_lockstep.tiling import Tile
from lockstep_services.engines.tvm_lockstep.tuning.modules import input_shape, module_of

_TURN_MS = 4
_ROUNDS = 5
# A tile that seems to win is timed for longer, or the luckiest of many would be taken for the best.
_CONFIRMATION_ROUNDS = 21


def _library(task: Task, tile: Tile, target: Target, folder: Path) -> Path:
    if not (path := folder / "-".join(map(str, (*astuple(tile), target.library)))).exists():
        partial = folder / f"partial-{target.library}"
        if failures := compile_kernels(module_of(task), partial, target, {task.name: tile}).failures:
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
