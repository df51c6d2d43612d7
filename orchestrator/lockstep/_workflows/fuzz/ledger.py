"""Hands out the graphs' numbers, and groups the faults that come back into findings."""

import threading
import time
from collections.abc import Sequence

from lockstep._fuzz.traits import are_akin
from lockstep._schema.fuzzing import Cause, Coverage, FuzzedBackend, FuzzFinding, Fuzzing, KnownCause
from lockstep._workflows.fuzz.explorer import Discovery, GraphResult


class Ledger:
    """Fills in `found`, for any number of threads. Its limits count what an earlier run of `found` has done too."""

    def __init__(self, found: Fuzzing, max_time_s: float, most_graphs: float) -> None:
        self.found, self._max_time_s, self._most_graphs = found, max_time_s, most_graphs
        self.lock = threading.RLock()
        # These are the files of the findings that have not been saved yet, by their ids.
        self.unsaved: dict[str, dict[str, bytes]] = {}
        # An earlier run was stopped in these, most likely while it reduced their faults. No limit cuts them off.
        self._interrupted = [*found.pending]
        self._waiting: list[int] = []
        self._started: float | None = None

    def start(self, backends: Sequence[FuzzedBackend], spent_s: float = 0) -> None:
        """Starts the clock, so that setting the backends up takes none of the time."""
        with self.lock:
            if self._started is None:
                self._started = time.monotonic() - self.found.seconds - spent_s
                counts = {one.label: one.compared for one in self.found.backends}
                self.found.backends = [one.model_copy(update={"compared": counts[one.label]}) for one in backends]

    @property
    def seconds_left(self) -> float:
        return self._max_time_s - (self.found.seconds if self._started is None else time.monotonic() - self._started)

    @property
    def progress(self) -> float:
        by_time = 1 - self.seconds_left / self._max_time_s if self._max_time_s < float("inf") else 0
        return min(max(by_time, self.found.graphs / self._most_graphs), 1)

    @property
    def left(self) -> float:
        """Returns how many graphs may still be handed out."""
        fresh = len(self._waiting) + max(self._most_graphs - self.found.next_graph, 0)
        return len(self._interrupted) + (fresh if self.seconds_left > 0 else 0)

    def take(self) -> int | None:
        with self.lock:
            if not self.left:
                return None
            if self._interrupted or self._waiting:
                return (self._interrupted or self._waiting).pop(0)
            self.found.pending.append(number := self.found.next_graph)
            self.found.next_graph += 1
            return number

    def give_back(self, numbers: Sequence[int]) -> None:
        with self.lock:
            self._waiting = sorted([*self._waiting, *numbers])

    def causes(self) -> list[Cause]:
        with self.lock:
            return self.found.causes

    def record(self, result: GraphResult) -> None:
        with self.lock:
            found = self.found
            found.pending.remove(result.number)
            found.seconds = round(time.monotonic() - (self._started or 0), 1)
            found.compared += bool(result.compared)
            for backend in found.backends:
                backend.compared += backend.label in result.backends
            found.unrepeated += [one for one in result.unrepeated if not self._group_of(one.cause)]
            if result.operators:
                found.opsets[result.opset] = found.opsets.get(result.opset, 0) + 1
            for name in result.dtypes:
                found.dtypes[name] = found.dtypes.get(name, 0) + 1
            for name in result.operators:
                coverage = found.operators.setdefault(name, Coverage())
                coverage.generated += 1
                coverage.compared += name in result.compared
            causes = [*result.causes, *(one.cause for one in result.unrepeated)]
            shown = [*map(self._add, result.discoveries), *map(self._group_of, causes)]
            for group in {id(one): one for one in shown if one}.values():
                group.graphs += 1

    def _group_of(self, cause: Cause) -> KnownCause | FuzzFinding | None:
        known = (one for one in self.found.known if one.cause.covers(cause))
        findings = (one for one in self.found.findings if any(own.covers(cause) for own in one.causes))
        return next(known, None) or next(findings, None)

    def _add(self, discovery: Discovery) -> KnownCause | FuzzFinding:
        found, new, cause = self.found, discovery.finding, discovery.finding.cause
        if group := self._group_of(cause):  # Another thread has reduced the same fault meanwhile.
            return group
        alike = [one for one in found.findings if one.owner == new.owner]
        covered = [one for one in alike if cause.covers(one.cause)]
        if not covered and (akin := next((one for one in alike if are_akin(one.cause, cause)), None)):
            akin.causes.append(cause)
            return akin
        new.graphs = sum(one.graphs for one in covered)
        new.causes += [other for one in covered for other in one.causes if not cause.covers(other)]
        found.findings = [*(one for one in found.findings if all(one is not other for other in covered)), new]
        self.unsaved[new.id] = discovery.files
        return new
