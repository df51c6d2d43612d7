"""Starts workers afresh, in turns, until the gates on memory and load time are decided."""

import random
import time
from collections.abc import Callable, Mapping, Sequence

from lockstep._base.progress import Update
from lockstep._config.specs import CaseSpec
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.scenarios.turns import GATE_OVERRUN
from lockstep._stats.costs import LOAD, MEMORY, Cost
from lockstep._stats.gates import standing

# These many loads are timed however long they take, and at least the second number if time allows.
_FEWEST_LOADS, _ENOUGH_LOADS = 3, 8
_MOST_TRIALS = {MEMORY: 12, LOAD: 200}
_CALLS_FOR_A_PEAK = 3


class CostTrials:
    def __init__(self, runs: Sequence[BackendRun], spec: CaseSpec, update: Update) -> None:
        self._runs, self._timing, self._update = {run.label: run for run in runs}, spec.timing, update
        self._shuffler = random.Random(spec.inputs.seed)
        # These are keyed by label.
        self.cold_loads_s: dict[str, list[float]] = {label: [] for label in self._runs}

    def run(self) -> Mapping[str, list[float]]:
        """Returns the cold loads. The peaks of further workers are kept by the backends' runs."""
        self._repeat(MEMORY, lambda run: run.peaks_mb, self._time_new_worker, 0, 0)
        self._repeat(LOAD, lambda run: self.cold_loads_s[run.label], self._load_cold, _FEWEST_LOADS, _ENOUGH_LOADS)
        return self.cold_loads_s

    def _is_open(self, cost: Cost, values: Sequence[float], reference: Sequence[float]) -> bool:
        if not (found := cost.paired(values, reference, self._timing.comparisons)):
            return False
        percent = cost.limit(self._timing)
        if percent is None:
            return found.verdict == "unclear" or found.assumed
        return standing(found, percent, is_last_look=False) == "undecided"

    def _repeat(
        self,
        cost: Cost,
        values: Callable[[BackendRun], Sequence[float]],
        trial: Callable[[BackendRun], None],
        fewest: int,
        enough: int,
    ) -> None:
        if not cost.is_wanted(self._timing):
            return
        pairs = [(self._runs[one], self._runs[other]) for one, other in self._timing.gated_pairs([*self._runs])]
        began = time.monotonic()
        for done in range(_MOST_TRIALS[cost]):
            spent = (time.monotonic() - began) / self._timing.max_time_s
            is_due = done < fewest or (done < enough and spent < 1)
            pairs = [pair for pair in pairs if all(run.is_running for run in pair)]
            # A reference goes on for as long as any of its pairs does, so their values stay in step.
            pairs = [x for x in pairs if is_due or (spent < GATE_OVERRUN and self._is_open(cost, *map(values, x)))]
            if not (runs := [*dict.fromkeys(run for pair in pairs for run in pair)]):
                return
            for run in self._shuffler.sample(runs, len(runs)):
                self._update(f"{run.label}, {cost.title}", None)
                trial(run)

    @staticmethod
    def _time_new_worker(run: BackendRun) -> None:
        run.renew()
        run.time(_CALLS_FOR_A_PEAK, 1, 0)

    def _load_cold(self, run: BackendRun) -> None:
        with run.keeping_failure(), run.opener.open_timed(skip_cache=True, tunes=False) as session:
            prepared = session.prepared
            self.cold_loads_s[run.label].append(
                prepared.compile_s + (prepared.transfer_ms + prepared.first_run_ms) / 1000
            )
