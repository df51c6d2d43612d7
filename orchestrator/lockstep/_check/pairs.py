"""Compares every output of two backends, on every input set."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lockstep._check.answers import Answer, ExtraRuns, OutputVerdict, Subject
from lockstep._check.compare import Comparison, compare
from lockstep._check.evidence import why_untelling
from lockstep._check.loss import pooled
from lockstep._check.one_output import OutputJudge
from lockstep._check.precisions import coarsest, file_precision
from lockstep._check.rule import TOLERANCES
from lockstep._check.saturation import squashing_behind
from lockstep._onnx.precision import precision_of
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Array


def _error(comparison: Comparison) -> float:
    return -1 if comparison.rel_rms is None else comparison.rel_rms


class PairChecker:
    def __init__(
        self,
        workload: Workload,
        extra: ExtraRuns | None = None,
        own_precisions: Mapping[str, str] | None = None,
        *,
        engines: Mapping[str, str] | None = None,
        expected: str | None = None,
    ) -> None:
        """`own_precisions` and `engines` are keyed by label. `expected` is the label of the expected outputs."""
        self._workload, self._extra, self._own_precisions = workload, extra or ExtraRuns(), own_precisions or {}
        self._expected = expected
        self._judge = OutputJudge(workload, self._extra, self._own_precisions, engines or {}, expected)
        self.noise, self.unpadded = self._judge.noise, self._judge.unpadded

    def check(self, answers: Mapping[str, list[Answer]], label: str, reference: str) -> dict[str, OutputVerdict]:
        """Returns each output's worst verdict over the input sets, with the figures of its largest error."""
        pairs = [(b, a) for a in answers[label] for b in answers[reference] if a.input_set == b.input_set]
        verdicts = {}
        for name in dict.fromkeys([*self._workload.model.outputs, *pairs[0][0].outputs, *pairs[0][1].outputs]):
            subject = self._subject(name, label, reference)
            verdict = self._joined(subject, *self._check_sets(subject, pairs))
            verdicts[name] = replace(verdict, saturated=self._saturated(subject, answers))
        return verdicts

    def _subject(self, name: str, label: str, reference: str) -> Subject:
        models = [self._workload.model_for(one) for one in (label, reference)]
        own = [self._own_precisions.get(one, "") for one in (label, reference)]
        files = [file_precision(model, name) for model in models]
        precision = self._precision(name, label, reference)
        sides = {(coarsest(file[0], chosen), file[1]) for file, chosen in zip(files, own, strict=True)}
        is_lossy = len(sides) > 1 and precision != "exact"
        tolerance, reason = self.tolerance(name, label, reference)
        has_noise = files[0] == files[1] and "quantized" not in own and self._workload.model.files and reason != "given"
        return Subject(name, label, reference, tolerance, reason, precision, is_lossy, is_lossy and not has_noise)

    def _saturated(self, subject: Subject, answers: Mapping[str, list[Answer]]) -> str | None:
        for label in (subject.reference, subject.label):
            if squashing := squashing_behind(self._workload.model_for(label), subject.name):
                return squashing.operator if self.saturated_sets(subject.name, label, answers[label]) else None
        return None

    def _check_sets(
        self, subject: Subject, pairs: Sequence[tuple[Answer, Answer]]
    ) -> tuple[list[OutputVerdict], list[Comparison]]:
        """Returns verdicts, and the figures of every set. After a mismatch, only a larger error is worth more runs."""
        found, figures, workload = list[OutputVerdict](), list[Comparison](), self._workload
        mismatch = None
        for theirs, ours in pairs:
            is_under_load = ours.is_under_load or theirs.is_under_load
            subject = replace(subject, input_set=ours.input_set, is_under_load=is_under_load)
            subject = replace(subject, is_exported=ours.is_exported or theirs.is_exported)
            if mismatch:
                if subject.input_set == workload.large_set or mismatch.rel_rms is None:
                    continue
                figures.append(compare(*self._judge.arrays(subject, ours, theirs), math.inf))
                # A fault is easier to follow on ordinary inputs.
                if subject.input_set in workload.extra_sets or _error(figures[-1]) <= _error(mismatch):
                    continue
            verdict = replace(self._judge.verdict(subject, ours, theirs), answers=(theirs, ours))
            found.append(verdict)
            figures.append(verdict.comparison)
            mismatch = verdict.comparison if verdict.comparison.difference else mismatch
        return found, figures

    def _joined(self, subject: Subject, found: Sequence[OutputVerdict], figures: Sequence[Comparison]) -> OutputVerdict:
        worst = max(found, key=lambda verdict: verdict.ruling.severity)
        difference = worst.comparison.difference
        largest = max([*figures, worst.comparison], key=_error)
        compared = [verdict for verdict in found if not verdict.untelling]
        telling = [verdict for verdict in compared if verdict.input_set != self._workload.large_set]
        if difference:
            untelling = None
        elif telling:
            outputs = {verdict.input_set: verdict.answers[0].outputs[subject.name] for verdict in telling}
            untelling = why_untelling(outputs, is_expected=subject.reference == self._expected)
        else:
            untelling = found[0].untelling
        losses = {verdict.input_set: verdict.ruling.loss for verdict in found if verdict.ruling.loss}
        return replace(
            worst,
            ruling=replace(worst.ruling, comparison=replace(largest, difference=difference)),
            untelling=untelling,
            large_noise=max((x.large_noise for x in found if x.large_noise is not None), default=None),
            compared={verdict.input_set for verdict in compared},
            loss=pooled(losses.values()) if losses else None,
            is_only_measured=subject.is_only_measured,
        )

    def tolerance(self, name: str, *labels: str) -> tuple[float, str]:
        given = self._workload.spec.check.tolerances
        if name in given or None in given:
            return given[name if name in given else None], "given"
        precision = coarsest(self._precision(name, *labels))
        return TOLERANCES[precision], precision

    def saturated_sets(self, name: str, label: str, answers: Sequence[Answer]) -> list[int]:
        """Returns the sets on which an output hides its scores. Wide values alone saturate any classifier."""
        workload = self._workload
        if not (squashing := squashing_behind(workload.model_for(label), name)):
            return []
        found = {x.input_set for x in answers if name in x.outputs and squashing.is_saturated(x.outputs[name])}
        found -= {workload.large_set}
        return sorted(found) if found - {workload.wide_set} else []

    def scores(self, name: str, input_set: int, label: str) -> Array | None:
        """Returns the scores behind an output, as that backend gives them for its own model."""
        squashing = squashing_behind(self._workload.model_for(label, input_set), name)
        scores = self._extra.probe(squashing.scores, input_set, label) if squashing else None
        if squashing is None or scores is None:
            return None
        return squashing.comparable(self.unpadded(squashing.scores, input_set, scores))

    def _precision(self, name: str, *labels: str) -> str:
        models = [self._workload.model_for(label) for label in labels]
        if all(precision_of(model.graph, name) == "exact" for model in models):
            return "exact"
        arithmetic, weights = zip(*(file_precision(model, name) for model in models), strict=True)
        # Rounded weights are no excuse where both sides have them.
        stored = weights if len({*weights}) > 1 else ()
        return coarsest(*arithmetic, *stored, *(self._own_precisions.get(label, "") for label in labels))
