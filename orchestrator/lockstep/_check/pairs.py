"""Compares every output of two backends, on every input set."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lockstep._base.diagnostics import Caution, Note, Undecided
from lockstep._check.compare import Comparison, compare, has_non_finite
from lockstep._check.evidence import why_untelling
from lockstep._check.noise_source import NoiseSource, NoisyRuns, no_runs
from lockstep._check.padding import without_padding
from lockstep._check.rounding import Scales
from lockstep._check.rows import reordered_like
from lockstep._check.rule import TOLERANCES, Arrays, Ruling, by_noise, by_tolerance, within_given
from lockstep._check.saturation import squashing_behind
from lockstep._check.ties import Ranking, Replay, only_ties_differ, ranking_behind, rankings_before
from lockstep._onnx.model import Model
from lockstep._onnx.precision import precision_of, weights_precision_of
from lockstep._schema.report import Noise
from lockstep._workload.workload import Workload
from lockstep_proto._spill import LARGE_BYTES
from lockstep_proto._tensors import Array

# These are reasons why an output was not compared.
RANDOM, _OF_VARYING_LENGTH = "random", "of a length that rounding changes"


@dataclass(frozen=True)
class Answer:
    """Holds one run's outputs."""

    input_set: int
    outputs: Mapping[str, Array]
    is_under_load: bool = False


@dataclass(frozen=True)
class OutputVerdict:
    ruling: Ruling
    tolerance: float
    tolerance_reason: str
    input_set: int = 0
    # This says whether the ruling is on the scores behind a saturated output.
    is_of_scores: bool = False
    # This says why the lack of a difference is no evidence.
    untelling: str | None = None
    # This is the noise that explains a difference, if a bug could hide in it too.
    large_noise: float | None = None
    # These are the reference's answer and the backend's, of the several that each may have given.
    answers: Sequence[Answer] = ()
    # These are the `input_set` and `is_of_scores` of every comparison that was made.
    compared: Collection[tuple[int, bool]] = ()

    @property
    def comparison(self) -> Comparison:
        return self.ruling.comparison


# A probe gives an inner tensor's values for an input set, from the backend with that label or else from any.
Probe = Callable[[str, int, str | None], Array | None]


@dataclass(frozen=True)
class ExtraRuns:
    """Holds the ways of running a model again, for what its outputs alone do not show."""

    probe: Probe = lambda *_: None
    noisy: NoisyRuns = no_runs
    # This says whether the backend with that label gives the same output every time, on an input set.
    repeats: Callable[[str, str, int], bool] = lambda *_: False
    # This replays the picks of the backend with that label on an input set, if they are ties within a tolerance.
    replay: Callable[[str, int, float], Replay | None] = lambda *_: None


@dataclass(frozen=True)
class _Subject:
    """Names one output of two backends on one input set, and says how closely they must agree."""

    name: str
    label: str
    reference: str
    tolerance: float
    # This is "given" for the user's tolerance, and else the precision that it is for.
    tolerance_reason: str
    precisions: set[str]
    input_set: int = 0
    is_under_load: bool = False


def _finite_on_one_side(subject: _Subject, output: Array, reference: Array) -> str:
    label, array = (subject.label, output) if has_non_finite(output) else (subject.reference, reference)
    count = array.size - int(np.isfinite(array).sum())
    return f"it is finite on one side only: {label} gives NaN or infinity in {count} of {array.size} places"


def _error(comparison: Comparison) -> float:
    return -1 if comparison.rel_rms is None else comparison.rel_rms


def _weights_precision(model: Model, output: str) -> str:
    """Takes the word of an engine that has looked into a file of its own format."""
    described = model.native.settings.get("weights-precision") if model.native else None
    return described if described in TOLERANCES else weights_precision_of(model.graph, output)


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
        self._engines, self._expected = engines or {}, expected
        self.noise = NoiseSource(workload.input_sets, self._extra.noisy)

    def check(self, answers: Mapping[str, list[Answer]], label: str, reference: str) -> dict[str, OutputVerdict]:
        """Returns each output's worst verdict over the input sets, with the figures of its largest error."""
        pairs = [(b, a) for a in answers[label] for b in answers[reference] if a.input_set == b.input_set]
        verdicts = {}
        for name in dict.fromkeys([*self._workload.model.outputs, *pairs[0][0].outputs, *pairs[0][1].outputs]):
            tolerance, reason = self.tolerance(name, label, reference)
            subject = _Subject(name, label, reference, tolerance, reason, self._precisions(name, (label, reference)))
            found, figures = self._check_sets(subject, pairs)
            if label != reference and not any(verdict.comparison.difference for verdict in found):
                found += self._check_scores(subject, answers)
            verdicts[name] = self._joined(name, found, figures, reference)
        return verdicts

    def _check_sets(
        self, subject: _Subject, pairs: Sequence[tuple[Answer, Answer]]
    ) -> tuple[list[OutputVerdict], list[Comparison]]:
        """Returns verdicts, and the figures of every set. After a mismatch, only a larger error is worth more runs."""
        found, figures, workload = list[OutputVerdict](), list[Comparison](), self._workload
        mismatch = None
        for theirs, ours in pairs:
            is_under_load = ours.is_under_load or theirs.is_under_load
            subject = replace(subject, input_set=ours.input_set, is_under_load=is_under_load)
            if mismatch:
                if subject.input_set == workload.large_set or mismatch.rel_rms is None:
                    continue
                figures.append(compare(self._array(subject, ours), self._array(subject, theirs), math.inf))
                # A fault is easier to follow on ordinary inputs.
                if subject.input_set in workload.extra_sets or _error(figures[-1]) <= _error(mismatch):
                    continue
            verdict = replace(self._check_output(subject, ours, theirs), answers=(theirs, ours))
            found.append(verdict)
            figures.append(verdict.comparison)
            mismatch = verdict.comparison if verdict.comparison.difference else mismatch
        return found, figures

    def _joined(
        self, name: str, found: Sequence[OutputVerdict], figures: Sequence[Comparison], reference: str
    ) -> OutputVerdict:
        worst = max(found, key=lambda verdict: verdict.ruling.severity)
        difference = worst.comparison.difference
        largest = max([*figures, worst.comparison], key=_error)
        compared = [verdict for verdict in found if not verdict.untelling]
        telling = [verdict for verdict in compared if verdict.input_set != self._workload.large_set]
        if difference or any(verdict.is_of_scores for verdict in telling):
            untelling = None
        elif telling:
            outputs = {verdict.input_set: verdict.answers[0].outputs[name] for verdict in telling}
            untelling = why_untelling(outputs, is_expected=reference == self._expected)
        else:
            untelling = found[0].untelling
        return replace(
            worst,
            ruling=replace(worst.ruling, comparison=replace(largest, difference=difference)),
            untelling=untelling,
            large_noise=max((x.large_noise for x in found if x.large_noise is not None), default=None),
            compared={(verdict.input_set, verdict.is_of_scores) for verdict in compared},
        )

    def tolerance(self, name: str, *labels: str) -> tuple[float, str]:
        given = self._workload.spec.check.tolerances
        if name in given or None in given:
            return given[name if name in given else None], "given"
        precision = max(self._precisions(name, labels), key=TOLERANCES.__getitem__)
        return TOLERANCES[precision], "float32" if precision == "exact" else precision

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

    def unpadded(self, name: str, input_set: int, array: Array) -> Array:
        inputs = self._workload.input_sets[input_set]
        return without_padding(self._workload.model_on(inputs).graph, inputs, name, array)

    def _array(self, subject: _Subject, answer: Answer) -> Array:
        return self.unpadded(subject.name, subject.input_set, answer.outputs[subject.name])

    def _precisions(self, name: str, labels: Sequence[str]) -> set[str]:
        models = [self._workload.model_for(label) for label in labels]
        found: set[str] = {precision_of(model.graph, name) for model in models}
        # Rounded weights are no excuse where both sides have them.
        if len(stored := {_weights_precision(model, name) for model in models}) > 1:
            found |= stored
        return found | {*filter(None, map(self._own_precisions.get, labels))}

    def _noisy_model(self, subject: _Subject) -> Model | None:
        """Returns the model whose noise applies. Between two precisions, the difference is more than rounding."""
        if len(subject.precisions) > 1 or subject.precisions == {"exact"}:
            return None
        workload, index = self._workload, subject.input_set
        models = (workload.model_on(workload.input_sets[index]), workload.model_for(subject.reference, index))
        return next(model for model in models if precision_of(model.graph, subject.name) in subject.precisions)

    def _measurements(
        self, subject: _Subject, tensor: str, like: Array, *view: Callable[[Array], Array]
    ) -> Iterator[tuple[Noise, Scales]]:
        if model := self._noisy_model(subject):
            yield from self.noise.measurements(model, tensor, subject.input_set, like, *view)

    def _check_output(self, subject: _Subject, ours: Answer, theirs: Answer) -> OutputVerdict:
        name, workload = subject.name, self._workload
        verdict = functools.partial(OutputVerdict, input_set=subject.input_set)
        limits = subject.tolerance, subject.tolerance_reason
        if name not in ours.outputs or name not in theirs.outputs:
            return verdict(Ruling(Comparison("only one of the two has it")), *limits)
        output, reference = self._array(subject, ours), self._array(subject, theirs)
        is_like = output.dtype == reference.dtype and output.ndim == reference.ndim
        is_wide = subject.input_set in (workload.wide_set, workload.large_set)
        is_random = name in workload.model.graph.random_tensors and is_like
        unchecked = functools.partial(verdict, Ruling(Comparison(None)), *limits)
        if is_random and not self._extra.repeats(subject.reference, name, subject.input_set):
            return unchecked(untelling=RANDOM)
        not_finite = [is_wide and is_like and has_non_finite(one) for one in (output, reference)]
        if all(not_finite) or (any(not_finite) and self._is_out_of_range(subject)):
            return unchecked(untelling="not finite")
        if any(not_finite):
            ruling = Ruling(Comparison(_finite_on_one_side(subject, output, reference), has_special=True))
        elif subject.input_set == workload.large_set:
            # Right engines may be far apart on such values, where a model saturates, ties or leaves a type's range.
            ruling = Ruling(Comparison(None))
        else:
            ruling = self._ruling(subject, output, reference, theirs)
            if ruling.comparison.difference and self._follows_from_ties(subject, output, reference):
                ruling = Ruling(Comparison(None, 0.0, 0.0), Note.TIES_BEFORE.of())
        if is_random and ruling.comparison.difference:
            # With a seed, each engine may repeat numbers of its own.
            is_steady = self._extra.repeats(subject.label, name, subject.input_set)
            if workload.model.graph.has_seeded_draws or not is_steady:
                return unchecked(untelling=RANDOM)
        return verdict(
            self._placed(ruling, subject),
            *limits,
            untelling=_OF_VARYING_LENGTH if ruling.remark and ruling.remark.kind == Note.OTHER_LENGTH else None,
            large_noise=ruling.noise.rel_rms if ruling.noise and ruling.proves_little and not is_wide else None,
        )

    def _is_out_of_range(self, subject: _Subject) -> bool:
        """Says whether our values make the model itself overflow. Each engine goes on from there in its own way."""
        labels = (subject.label, subject.reference)
        models = (self._workload.model_for(label, subject.input_set) for label in labels)
        # A build that has no graph of its own is taken for the case's model.
        main = self._workload.model_on(self._workload.input_sets[subject.input_set])
        ours, theirs = (model if model.files else main for model in models)
        are_one_engine = len({self._engines.get(label) or label for label in labels}) == 1
        if ours.sha256 != theirs.sha256 or are_one_engine:
            return False
        return self.noise.overflows(theirs, subject.name, subject.input_set)

    def _placed(self, ruling: Ruling, subject: _Subject) -> Ruling:
        """Says on which input set a difference lies."""
        if not (difference := ruling.comparison.difference):
            return ruling
        workload = self._workload
        title = "".join(workload.titles[subject.input_set :][:1]) or f"input set {subject.input_set + 1}"
        place = f" ({title})" if len(workload.input_sets) > 1 else ""
        place += ", computed under load" if subject.is_under_load else ""
        return replace(ruling, comparison=replace(ruling.comparison, difference=difference + place))

    def _ruling(self, subject: _Subject, output: Array, reference: Array, theirs: Answer) -> Ruling:
        if output.shape != reference.shape or output.dtype != reference.dtype:
            return self._of_other_shape(subject, output, reference)
        is_unordered = subject.name in self._workload.spec.check.unordered
        if is_unordered and compare(output, reference, subject.tolerance).difference:
            reordered = self._of_values(subject, reordered_like(output, reference), reference)
            if not reordered.comparison.difference:
                return replace(reordered, remark=reordered.remark or Note.OTHER_ORDER.of())
        ranking = ranking_behind(self._workload.model_on(self._workload.input_sets[subject.input_set]), subject.name)
        if ranking and (found := compare(output, reference, 0)).difference:
            values = theirs.outputs.get(ranking.values)
            values = self._extra.probe(ranking.values, subject.input_set, None) if values is None else values
            if values is not None and self._are_ties(subject, output, reference, values, ranking):
                return Ruling(Comparison(None, 0.0, 0.0), Note.TIES.of())
            ruling = self._by_count(subject, output, reference) if values is None else Ruling(found)
        else:
            ruling = self._of_values(subject, output, reference)
        # Reordering takes several copies.
        if (difference := ruling.comparison.difference) and output.nbytes < LARGE_BYTES:
            moved = compare(reordered_like(output, reference), reference, subject.tolerance)
            plain = compare(output, reference, subject.tolerance)
            # Pairing each value with its nearest shrinks any error a little.
            if plain.difference and not moved.difference and (moved.rel_rms or 0) <= (plain.rel_rms or math.inf) / 10:
                difference = f"it has the same rows in another order (--unordered accepts that); {difference}"
        return replace(ruling, comparison=replace(ruling.comparison, difference=difference))

    def _of_other_shape(self, subject: _Subject, output: Array, reference: Array) -> Ruling:
        """Lets the number of detections and the like differ, if rounding changes it as much."""
        found = compare(output, reference, 0)
        is_counted = any(not isinstance(size, int) for size in self._workload.model.graph.dimensions(subject.name))
        if is_counted and output.dtype == reference.dtype and output.ndim == reference.ndim:
            like = max(reference, output, key=lambda x: bool(x.size))
            for noise, _ in self._measurements(subject, subject.name, like):
                if 0 < abs(output.size - reference.size) <= noise.size_range:
                    note = Note.OTHER_LENGTH.of(difference=found.difference)
                    return Ruling(Comparison(None), note, proves_little=True, noise=noise)
        return Ruling(found)

    def _of_values(self, subject: _Subject, output: Array, reference: Array) -> Ruling:
        arrays = Arrays(output, reference)
        if subject.tolerance_reason == "given" and arrays.are_floats:
            return by_tolerance(arrays, subject.tolerance)
        if subject.tolerance_reason == "given" and subject.precisions != {"exact"}:
            is_named = subject.name in self._workload.spec.check.tolerances
            if ruling := within_given(arrays, subject.tolerance, reference.dtype, is_named=is_named):
                return ruling
        measurements = self._measurements(subject, subject.name, reference)
        return by_noise(arrays, subject.tolerance, measurements, is_quantized="quantized" in subject.precisions)

    def _by_count(self, subject: _Subject, indices: Array, reference: Array) -> Ruling:
        """Judges indices by how many of them rounding changes."""
        return by_noise(Arrays(indices, reference), 0, self._measurements(subject, subject.name, reference))

    def _are_ties(self, subject: _Subject, indices: Array, reference: Array, values: Array, ranking: Ranking) -> bool:
        # A tolerance that the user gave for the indices says nothing of the values behind them.
        tolerance = max(TOLERANCES[precision] for precision in subject.precisions)
        if only_ties_differ(indices, reference, values, ranking.axis, tolerance):
            return True
        # The noise of the values is that of the most sensitive one, so the indices must also change seldom enough.
        return not self._by_count(subject, indices, reference).comparison.difference and any(
            only_ties_differ(indices, reference, values, ranking.axis, tolerance, 2 * noise.largest)
            for noise, _ in self._measurements(subject, ranking.values, values)
        )

    def _follows_from_ties(self, subject: _Subject, output: Array, reference: Array) -> bool:
        """Says whether the two have broken ties differently, and each is right for its own choice."""
        name, index = subject.name, subject.input_set
        rankings = rankings_before(self._workload.model_for(subject.label, index), [name])
        labels = (subject.label, subject.reference)
        if not rankings or len({self._workload.model_for(label, index).sha256 for label in labels}) > 1:
            return False
        tolerance = max(TOLERANCES[precision] for precision in subject.precisions)
        picks = []
        for label, array in zip(labels, (output, reference), strict=True):
            if not (replay := self._extra.replay(label, index, tolerance)) or name not in replay.outputs:
                return False
            wanted = self.unpadded(name, index, replay.outputs[name])
            if (wanted.shape, wanted.dtype) != (array.shape, array.dtype):
                return False
            if self._of_values(subject, array, wanted).comparison.difference:
                return False
            picks.append(replay.picks)
        return any(not np.array_equal(picks[0][indices], picks[1][indices]) for indices in rankings)

    def _check_scores(self, subject: _Subject, answers: Mapping[str, list[Answer]]) -> Iterator[OutputVerdict]:
        """Compares what goes into a saturated softmax or the like, up to the first mismatch."""
        name = subject.name
        labels = (subject.reference, subject.label)
        owner = next((x for x in labels if squashing_behind(self._workload.model_for(x), name)), None)
        if owner is None or name in self._workload.model.graph.random_tensors:
            return
        shared = set.intersection(*({answer.input_set for answer in answers[one]} for one in labels))
        for index in (index for index in self.saturated_sets(name, owner, answers[owner]) if index in shared):
            ruling = self._ruling_on_scores(replace(subject, input_set=index), owner)
            untelling = "saturated" if ruling.remark else None
            yield OutputVerdict(ruling, subject.tolerance, subject.tolerance_reason, index, True, untelling)
            if ruling.comparison.difference or untelling:
                return

    def _ruling_on_scores(self, subject: _Subject, owner: str) -> Ruling:
        name, index = subject.name, subject.input_set
        squashing = squashing_behind(self._workload.model_for(owner, index), name)
        operator = squashing.operator if squashing else "output"
        theirs = self.scores(name, index, subject.reference)
        ours = None if theirs is None else self.scores(name, index, subject.label)
        if squashing is None or ours is None or theirs is None or ours.shape != theirs.shape:
            # Expected outputs and a tolerance both say that the output itself is what counts.
            is_waived = subject.tolerance_reason == "given" or subject.reference == self._expected
            kind = Caution.SCORES_NOT_COMPARED if is_waived else Undecided.HIDDEN_SCORES
            return Ruling(Comparison(None), kind.of(operator=operator))
        # Two files may keep their scores in different types.
        arrays = Arrays(ours.astype(theirs.dtype), theirs)
        if subject.tolerance_reason == "given":
            ruling = by_tolerance(arrays, subject.tolerance)
        else:
            measurements = self._measurements(subject, squashing.scores, theirs, squashing.comparable)
            is_quantized = subject.tolerance_reason == "quantized"
            ruling = by_noise(arrays, subject.tolerance, measurements, is_quantized=is_quantized)
        if difference := self._placed(ruling, subject).comparison.difference:
            return Ruling(replace(ruling.comparison, difference=f"before its {operator}, {difference}"))
        return Ruling(Comparison(None), None if ruling.noise else ruling.remark)
