"""A pass over all of a user's data: accuracy, and the batches on which backends differ."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from lockstep._base.progress import Update
from lockstep._check.accuracy import AccuracyCounter, Metric, missed_gates
from lockstep._check.cross_check import using_tf32
from lockstep._check.pairs import Answer, PairChecker
from lockstep._config.specs import CaseSpec
from lockstep._runner.backend_run import BackendRun
from lockstep._schema.report import Case
from lockstep._workload.data.batches import Batch
from lockstep._workload.workload import Tensors, Workload


class _Watch:
    """Keeps the first batch on which a backend differs in some way as an input set, for the cross-check to judge."""

    def __init__(self, workload: Workload, contenders: Sequence[BackendRun]) -> None:
        self._workload, self._contenders = workload, contenders
        self._checker = PairChecker(workload, lambda *_: None, using_tf32(contenders))
        self._known: set[tuple[str, str]] = set()
        self.differing = Counter[str]()

    def see(self, batch: Batch, outputs: Mapping[str, Tensors], *, is_kept: bool) -> None:
        workload, answers = self._workload, {label: [Answer(0, found)] for label, found in outputs.items()}
        first, *others = outputs
        found = {
            (label, name)
            for label in others
            for name, verdict in self._checker.check(answers, label, first).items()
            if verdict.comparison.difference
        }
        self.differing.update({label for label, _ in found})
        if found - self._known and not is_kept:
            for contender in self._contenders:
                if contender.label in outputs:
                    contender.answers.append(Answer(len(workload.input_sets), outputs[contender.label]))
            workload.input_sets.append(batch.inputs)
            workload.titles.append(batch.title)
        self._known |= found


def _batches(workload: Workload) -> Iterator[Batch]:
    if workload.batches and workload.spec.habits != "mmdeploy":
        yield from workload.batches
    elif workload.spec.inputs and not workload.spec.habits:
        for inputs in workload.input_sets:
            yield Batch(inputs, next((len(array) for array in inputs.values() if array.ndim), 0), [], "")


def _gates(case: Case, spec: CaseSpec) -> None:
    if spec.min_accuracy is not None or spec.max_drop is not None:
        first, found = case.results[0].label, {r.label: r.accuracy for r in case.results if r.accuracy}
        case.backends_named |= first not in found  # the gates need it, so its absence is not excused
        case.findings += missed_gates(found, first, [*found], spec, case.metric)


def evaluate(
    case: Case, workload: Workload, contenders: Sequence[BackendRun], metric: Metric | None, update: Update
) -> None:
    """Fills in each result's accuracy, and the case's notes and failed gates."""
    tallies = {one.label: AccuracyCounter(workload.model_for(one.label).scores, metric) for one in contenders}
    watch, kept, stream, done = _Watch(workload, contenders), len(workload.input_sets), workload.batches, 0
    has_labels, case.metric = bool(stream and stream.has_labels), metric.name if metric else None
    for index, batch in enumerate(
        itertools.takewhile(lambda _: any(one.is_running for one in contenders), _batches(workload))
    ):
        outputs = {}
        for contender in filter(lambda one: one.is_running, contenders):
            earlier = (answer.outputs for answer in contender.answers if answer.input_set == index < kept)
            if found := next(earlier, None) or contender.infer(batch.inputs):
                outputs[contender.label] = found
        first = contenders[0].label
        first_scores = outputs.get(first, {}).get(workload.model_for(first).scores)
        for label, found in outputs.items() if batch.count else ():
            rows, labels = stream.size if stream else batch.count, batch.labels if has_labels else batch.count
            tallies[label].add(found, None if label == first else first_scores, rows, labels)
        if stream and outputs:
            watch.see(batch, outputs, is_kept=index < kept)
            done += 1
            update(f"{done * stream.size} samples", None)
    for contender in contenders:
        if contender.is_running:
            contender.result.accuracy = tallies[contender.label].result()
    if stream:
        case.notes.append(stream.summary())
        case.notes += [f"{label} differs on {count} of {done} batches" for label, count in watch.differing.items()]
    _gates(case, workload.spec)
