"""Each tuner picks a task's next trial from the tiles that have not been tried."""

import math
import operator
import random
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from lockstep_services.engine_api.adapter import Unavailable
from lockstep_services.engines.tvm.cpu import Tile
from lockstep_services.engines.tvm.tasks import PATCH_SIZES, Task
from lockstep_services.engines.tvm.tuning.records import Record

_KINDS = ("matmul", "conv", "depthwise")
_EXPLORATION = 0.15
_MIN_TRAINING_RECORDS = 8
_MAX_TRAINING_RECORDS = 3000
_POPULATION = 4
_SIMILAR_TASKS = 2
# A trial that failed counts as this relative time.
_FAILED = 3.0


@dataclass(frozen=True)
class Search:
    """Holds what a tuner knows when it picks a trial."""

    task: Task
    # These are in the rules' order of preference.
    untried: Sequence[Tile]
    own: Sequence[Record]
    # These are the records of every task and machine.
    known: Sequence[Record]
    random: random.Random


def _score(record: Record) -> float:
    return record.relative or _FAILED


def warm_start(search: Search) -> Tile | None:
    """Returns the best tile of one of the most similar tasks, if it has not been tried."""

    def distance(record: Record) -> float:
        return math.dist(np.log(record.sizes), np.log(search.task.sizes))

    winners: dict[tuple[str, str], Record] = {}
    for record in sorted(search.known, key=_score):
        if record.kind == search.task.kind and _score(record) < 1 and record not in search.own:
            winners.setdefault((record.task, record.machine), record)
    nearest = sorted(winners.values(), key=distance)[:_SIMILAR_TASKS]
    return next((record.tile for record in nearest if record.tile in search.untried), None)


def _grid(search: Search) -> Tile:
    return search.untried[0]


def _random(search: Search) -> Tile:
    return search.random.choice(search.untried)


def _evolutionary(search: Search) -> Tile:
    """Crosses two of the best tiles so far, and returns the nearest tile that is new."""
    if search.random.random() < _EXPLORATION:
        return _random(search)
    population = sorted(search.own, key=_score)[:_POPULATION]
    parents = [astuple(record.tile) for record in (population[0], search.random.choice(population))]
    child = [search.random.choice(genes) for genes in zip(*parents, strict=True)]
    return min(search.untried, key=lambda tile: (sum(map(operator.ne, astuple(tile), child)), search.random.random()))


def _features(kind: str, sizes: Sequence[int], tile: Tile) -> list[float]:
    _, rows, columns, depth = sizes
    waste = [-rows % tile.rows / rows, -columns % tile.columns / columns]
    shape = [tile.rows * tile.columns, tile.rows / tile.columns, depth * tile.columns, depth * columns]
    return [
        *(float(kind == one) for one in _KINDS),
        *sizes,
        *astuple(tile)[:-1],
        PATCH_SIZES.get(tile.algorithm, 0),
        *waste,
        *shape,
    ]


def _xgboost(search: Search) -> Tile:
    try:
        import xgboost
    except ImportError as error:
        raise Unavailable(f"this environment has no XGBoost ({error}): choose another tuner") from error
    known = search.known[-_MAX_TRAINING_RECORDS:]
    if sum(record.relative != 1 for record in known) < _MIN_TRAINING_RECORDS:
        return _evolutionary(search)
    if search.random.random() < _EXPLORATION:
        return _random(search)
    seen = np.array([_features(record.kind, record.sizes, record.tile) for record in known])
    # It uses one thread, since trials are forked from this process and threads do not survive that.
    data = xgboost.DMatrix(seen, np.log([_score(record) for record in known]), nthread=1)
    model = xgboost.train({"max_depth": 4, "eta": 0.2, "nthread": 1, "verbosity": 0}, data, 40)
    candidates = np.array([_features(search.task.kind, search.task.sizes, tile) for tile in search.untried])
    return search.untried[int(model.predict(xgboost.DMatrix(candidates, nthread=1)).argmin())]


TUNERS: dict[str, Callable[[Search], Tile]] = {
    "xgboost": _xgboost,
    "evolutionary": _evolutionary,
    "random": _random,
    "grid": _grid,
}
