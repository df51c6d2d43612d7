"""Picks a task's next trial from the tiles that have not been tried.

The rules' tile comes first, and then the best tiles of the most similar tasks. After that the search crosses two of the
best tiles so far, and now and then tries one at random.
"""

import math
import operator
import random
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from lockstep_services.engines.tvm_lockstep.tasks import Task
from lockstep_services.engines.tvm_lockstep.tiling import Tile
from lockstep_services.engines.tvm_lockstep.tuning.records import Record

_EXPLORATION = 0.15
_POPULATION = 4
_SIMILAR_TASKS = 2
# A trial that failed counts as this relative time.
_FAILED = 3.0


@dataclass(frozen=True)
class Search:
    """Holds what the search knows when it picks a trial."""

    task: Task
    # These are in the rules' order of preference.
    untried: Sequence[Tile]
    own: Sequence[Record]
    # These are the records of every task and machine.
    known: Sequence[Record]
    random: random.Random


def _score(record: Record) -> float:
    return record.relative or _FAILED


def _warm_start(search: Search) -> Tile | None:
    """Returns the best tile of one of the most similar tasks, if it has not been tried."""

    def distance(record: Record) -> float:
        return math.dist(np.log(record.sizes), np.log(search.task.sizes))

    winners: dict[tuple[str, str], Record] = {}
    for record in sorted(search.known, key=_score):
        if record.kind == search.task.kind and _score(record) < 1 and record not in search.own:
            winners.setdefault((record.task, record.machine), record)
    nearest = sorted(winners.values(), key=distance)[:_SIMILAR_TASKS]
    return next((record.tile for record in nearest if record.tile in search.untried), None)


def _evolved(search: Search) -> Tile:
    """Crosses two of the best tiles so far, and returns the nearest tile that is new."""
    if search.random.random() < _EXPLORATION:
        return search.random.choice(search.untried)
    population = sorted(search.own, key=_score)[:_POPULATION]
    parents = [astuple(record.tile) for record in (population[0], search.random.choice(population))]
    child = [search.random.choice(genes) for genes in zip(*parents, strict=True)]
    return min(search.untried, key=lambda tile: (sum(map(operator.ne, astuple(tile), child)), search.random.random()))


def next_tile(search: Search) -> Tile:
    return _warm_start(search) or _evolved(search)
