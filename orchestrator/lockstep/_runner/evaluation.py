"""Runs all of a user's data through the backends, for accuracy and for the batches on which they differ."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.progress import Update
from lockstep._check.accuracy import AccuracyCounter, missed_gates
from lockstep._check.answers import Answer
from lockstep._check.classifiers import has_top1
from lockstep._check.compare import Comparison
from lockstep._check.metric import Metric
from lockstep._check.pairs import PairChecker
from lockstep._data.batches import Batch
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.scenarios import scenario_of
from lockstep._schema.outputs import Accuracy
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Array, Tensors

_FIRST_BATCHES = 4


@dataclass(frozen=True)
class Evaluation:
    # This has the batches that were kept for the cross-check as further input sets.
    workload: Workload
    # This is keyed by label.
    accuracy: Mapping[str, Accuracy] = field(default_factory=dict)
    diagnostics: Sequence[Diagnostic] = ()
    metric: str | None = None


def _size(found: Comparison, output: Array | None, reference: Array | None) -> float:
    """Ranks a difference among those of the same output."""
    if output is None or reference is None or found.has_special:
        return math.inf
    if output.shape != reference.shape:
        return 2 + abs(output.size - reference.size) / max(output.size, reference.size, 1)
    # The distance between two indices says nothing.
    return float(np.mean(output != reference)) if reference.dtype.name in ("int32", "int64") else found.rel_rms or 0


class _DifferingBatches:
    """Keeps some batches as input sets, for the cross-check to judge.

    For each backend and output, those are the worst and the first few that are beyond the tolerance, since rounding may
    explain only some.
    """

    def __init__(self, workload: Workload, backends: Sequence[BackendRun]) -> None:
        self.workload, self._backends = workload, backends
        self._precisions = {one.label: one.precision for one in backends}
        self._worst: dict[tuple[str, str], tuple[float, Batch, Mapping[str, Tensors]]] = {}
        self._largest: dict[tuple[str, str], tuple[float, Batch, Mapping[str, Tensors]]] = {}
        self._kept: list[Batch] = []
        self._differing = 0
        self.counts = Counter[str]()

    def check(self, batch: Batch, outputs: Mapping[str, Tensors], *, is_kept: bool) -> None:
        alone = self.workload.only(batch.inputs)
        checker, answers = PairChecker(alone, None, self._precisions), {x: [Answer(0, y)] for x, y in outputs.items()}
        first, *others = outputs
        verdicts = {(x, name): one for x in others for name, one in checker.check(answers, x, first).items()}
        found = {key: verdict.comparison for key, verdict in verdicts.items() if verdict.comparison.difference}
        for key, verdict in verdicts.items():
            if (error := verdict.comparison.rel_rms or 0) > (self._largest[key][0] if key in self._largest else 0):
                self._largest[key] = error, batch, outputs
        self.counts.update({label for label, _ in found})
        if is_kept:
            self._kept.append(batch)
        self._differing += bool(found)
        if found.keys() - self._worst.keys() or (found and self._differing <= _FIRST_BATCHES):
            self._keep(batch, outputs)
        for key, comparison in found.items():
            size = _size(comparison, *(outputs[label].get(key[1]) for label in (key[0], first)))
            if key not in self._worst or size > self._worst[key][0]:
                self._worst[key] = size, batch, outputs

    def keep_worst(self) -> None:
        for _, batch, outputs in (*self._worst.values(), *self._largest.values()):
            self._keep(batch, outputs)

    def _keep(self, batch: Batch, outputs: Mapping[str, Tensors]) -> None:
        if not any(batch is one for one in self._kept):
            self._kept.append(batch)
            for backend in self._backends:
                if backend.label in outputs:
                    backend.answers.append(Answer(len(self.workload.input_sets), outputs[backend.label]))
            self.workload = self.workload.with_titled_set(batch.inputs, batch.title)


def _batches(workload: Workload) -> Iterator[Batch]:
    if workload.batches and not scenario_of(workload.spec).reads_data:
        yield from workload.batches
    elif workload.spec.inputs.sources and workload.spec.check.compares_top1:
        for inputs in workload.input_sets[: workload.given_sets]:
            yield Batch(inputs, next((len(array) for array in inputs.values() if array.ndim), 0), [], "")


def evaluate(workload: Workload, backends: Sequence[BackendRun], metric: Metric | None, update: Update) -> Evaluation:
    counters = {one.label: AccuracyCounter(one.model.scores, metric) for one in backends}
    differing = _DifferingBatches(workload, backends)
    kept = workload.given_sets
    stream = workload.batches
    has_labels = bool(stream and stream.has_labels)
    first = backends[0]
    done = 0
    is_classifier = has_top1(workload.model, workload.spec.check, has_labels=has_labels)
    batches = itertools.takewhile(lambda _: any(one.is_running for one in backends), _batches(workload))
    for index, batch in enumerate(batches):
        outputs = {}
        for backend in filter(lambda one: one.is_running, backends):
            earlier = (answer.outputs for answer in backend.answers if answer.input_set == index < kept)
            if found := next(earlier, None) or backend.infer(batch.inputs):
                outputs[backend.label] = found
        first_scores = outputs.get(first.label, {}).get(first.model.scores) if is_classifier else None
        for label, found in outputs.items() if batch.count else ():
            rows, labels = stream.size if stream else batch.count, batch.labels if has_labels else batch.count
            counters[label].add(found, None if label == first.label else first_scores, rows, labels)
        if stream and outputs:
            differing.check(batch, outputs, is_kept=index < kept)
            done += 1
            update(f"{done * stream.size} samples", None)
    differing.keep_worst()
    accuracy = {one.label: result for one in backends if one.is_running and (result := counters[one.label].result())}
    notes = []
    if stream:
        notes += [note for note in stream.notes if note not in workload.notes]
        notes.append(Note.SAMPLES.of(summary=stream.summary(), is_whole=stream.is_whole))
    notes += [Note.DIFFERING_BATCHES.of(label, count=count, total=done) for label, count in differing.counts.items()]
    name = metric.name if metric else None
    gates = missed_gates(accuracy, first.label, [*accuracy], workload.spec.check, name)
    return Evaluation(differing.workload, accuracy, notes + gates, name)
