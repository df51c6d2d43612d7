"""Compares every output of two backends, on every input set."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lockstep._base.diagnostics import Note, Undecided
from lockstep._check.compare import Comparison, compare, has_non_finite
from lockstep._check.evidence import why_untelling
from lockstep._check.loss import Lost, lost_in, pooled
from lockstep._check.noise_source import NoiseSource, NoisyRuns, no_runs
from lockstep._check.padding import without_padding
from lockstep._check.precisions import coarsest, file_precision
from lockstep._check.rounding import Scales
from lockstep._check.rows import reordered_like
from lockstep._check.rule import TOLERANCES, Arrays, Ruling, by_noise, by_tolerance, within_given
from lockstep._check.saturation import squashing_behind
from lockstep._check.ties import Ranking, Replay, only_ties_differ, ranking_behind, rankings_before
from lockstep._engines.discovery import sums_in_half
from lockstep._onnx.model import Model
from lockstep._onnx.noisy import Rounding
from lockstep._onnx.precision import precision_of
from lockstep._schema.report import Noise
from lockstep._workload.workload import Workload
from lockstep_proto._spill import LARGE_BYTES
from lockstep_proto._tensors import Array, Tensors

# These are reasons why an output was not compared.
RANDOM, _OF_VARYING_LENGTH = "random", "of a length that rounding changes"
# Against the user's own outputs, an error above this is never a pass, however large the noise is.
_FAR_FROM_EXPECTED = 0.25
# Where the noise is unknown, a bug could hide in an error of this size.
WEAK_ERROR = 2.0**-7


@dataclass(frozen=True)
class Answer:
    """Holds one run's outputs."""

    input_set: int
    outputs: Mapping[str, Array]
    is_under_load: bool = False
    # The backend's export gave these, in a fresh process.
    is_exported: bool = False


@dataclass(frozen=True)
class OutputVerdict:
    ruling: Ruling
    tolerance: float
    tolerance_reason: str
    input_set: int = 0
    # This names the saturated operator that hides its scores, if the output comes from one.
    saturated: str | None = None
    # This says why the lack of a difference is no evidence.
    untelling: str | None = None
    # This is the noise that explains a difference, if a bug could hide in it too.
    large_noise: float | None = None
    # These are the reference's answer and the backend's, of the several that each may have given.
    answers: Sequence[Answer] = ()
    # It was compared on these input sets.
    compared: Collection[int] = ()
    # Between two precisions, this is the loss over all usual input sets.
    loss: Lost | None = None
    # The difference is more than rounding, so only the loss was measured.
    is_only_measured: bool = False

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
    # This runs a model on the plain engine.
    plain: Callable[[Model, Tensors], Tensors | None] = lambda *_: None


@dataclass(frozen=True)
class _Subject:
    """Names one output of two backends on one input set, and says how closely they must agree."""

    name: str
    label: str
    reference: str
    tolerance: float
    # This is "given" for the user's tolerance, and else the precision that it is for.
    tolerance_reason: str
    # This is the coarsest arithmetic on either side, or "exact".
    precision: str
    # One side computes more coarsely than the other.
    is_lossy: bool
    # More than rounding lies between the two.
    is_only_measured: bool
    input_set: int = 0
    is_under_load: bool = False
    is_exported: bool = False


def _finite_on_one_side(subject: _Subject, output: Array, reference: Array) -> str:
    label, array = (subject.label, output) if has_non_finite(output) else (subject.reference, reference)
    count = array.size - int(np.isfinite(array).sum())
    return f"it is finite on one side only: {label} gives NaN or infinity in {count} of {array.size} places"


def _error(comparison: Comparison) -> float:
    return -1 if comparison.rel_rms is None else comparison.rel_rms


def _kind(array: Array) -> str:
    return (
        "integer"
        if array.dtype.name in ("int32", "int64")
        else "float"
        if array.dtype.kind == "f"
        else array.dtype.name
    )


def _large_noise(subject: _Subject, ruling: Ruling, reference: Array) -> float | None:
    """Returns the size of what passes as rounding, if a bug could hide in that."""
    if ruling.noise:
        return ruling.noise.rel_rms if ruling.proves_little else None
    error = ruling.comparison.rel_rms or 0
    is_unexplained = subject.tolerance_reason != "given" and reference.dtype.kind == "f" and error >= WEAK_ERROR
    return error if is_unexplained and not ruling.comparison.difference else None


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
            subject = self._subject(name, label, reference)
            verdict = self._joined(subject, *self._check_sets(subject, pairs))
            verdicts[name] = replace(verdict, saturated=self._saturated(subject, answers))
        return verdicts

    def _subject(self, name: str, label: str, reference: str) -> _Subject:
        models = [self._workload.model_for(one) for one in (label, reference)]
        own = [self._own_precisions.get(one, "") for one in (label, reference)]
        files = [file_precision(model, name) for model in models]
        precision = self._precision(name, label, reference)
        sides = {(coarsest(file[0], chosen), file[1]) for file, chosen in zip(files, own, strict=True)}
        is_lossy = len(sides) > 1 and precision != "exact"
        tolerance, reason = self.tolerance(name, label, reference)
        has_noise = files[0] == files[1] and "quantized" not in own and self._workload.model.files and reason != "given"
        return _Subject(name, label, reference, tolerance, reason, precision, is_lossy, is_lossy and not has_noise)

    def _saturated(self, subject: _Subject, answers: Mapping[str, list[Answer]]) -> str | None:
        for label in (subject.reference, subject.label):
            if squashing := squashing_behind(self._workload.model_for(label), subject.name):
                return squashing.operator if self.saturated_sets(subject.name, label, answers[label]) else None
        return None

    def _check_sets(
        self, subject: _Subject, pairs: Sequence[tuple[Answer, Answer]]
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
                figures.append(compare(*self._arrays(subject, ours, theirs), math.inf))
                # A fault is easier to follow on ordinary inputs.
                if subject.input_set in workload.extra_sets or _error(figures[-1]) <= _error(mismatch):
                    continue
            verdict = replace(self._check_output(subject, ours, theirs), answers=(theirs, ours))
            found.append(verdict)
            figures.append(verdict.comparison)
            mismatch = verdict.comparison if verdict.comparison.difference else mismatch
        return found, figures

    def _joined(
        self, subject: _Subject, found: Sequence[OutputVerdict], figures: Sequence[Comparison]
    ) -> OutputVerdict:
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

    def unpadded(self, name: str, input_set: int, array: Array) -> Array:
        inputs = self._workload.input_sets[input_set]
        return without_padding(self._workload.model_on(inputs).graph, inputs, name, array)

    def _arrays(self, subject: _Subject, ours: Answer, theirs: Answer) -> tuple[Array, Array]:
        """Returns both outputs. A file that has other types than the reference's is brought to those."""
        output, reference = (
            self.unpadded(subject.name, subject.input_set, x.outputs[subject.name]) for x in (ours, theirs)
        )
        models = [self._workload.model_for(label) for label in (subject.label, subject.reference)]
        has_own_types = subject.is_only_measured or models[0].input_dtypes != models[1].input_dtypes
        if has_own_types and output.dtype != reference.dtype and _kind(output) == _kind(reference):
            wider = np.promote_types(output.dtype, reference.dtype)
            return output.astype(wider), reference.astype(wider)
        if subject.precision == "bfloat16" and output.dtype == reference.dtype == np.float16:
            # The largest float16, which masks are filled with, rounds up to infinity.
            top = np.finfo(np.float16).max
            return np.clip(output, -top, top), np.clip(reference, -top, top)
        return output, reference

    def _precision(self, name: str, *labels: str) -> str:
        models = [self._workload.model_for(label) for label in labels]
        if all(precision_of(model.graph, name) == "exact" for model in models):
            return "exact"
        arithmetic, weights = zip(*(file_precision(model, name) for model in models), strict=True)
        # Rounded weights are no excuse where both sides have them.
        stored = weights if len({*weights}) > 1 else ()
        return coarsest(*arithmetic, *stored, *(self._own_precisions.get(label, "") for label in labels))

    def _measurements(self, subject: _Subject, tensor: str, like: Array) -> Iterator[tuple[Noise, Scales]]:
        own = [self._own_precisions.get(label, "") for label in (subject.label, subject.reference)]
        if subject.precision == "exact" or subject.is_only_measured or "quantized" in own:
            return
        workload, index = self._workload, subject.input_set
        main, theirs = workload.model_on(workload.input_sets[index]), workload.model_for(subject.reference, index)
        model = main if file_precision(main, subject.name) == file_precision(theirs, subject.name) else theirs
        engines = (self._engines.get(label, "") for label in (subject.label, subject.reference))
        has_half_sums = subject.precision == "float16" and any(map(sums_in_half, engines))
        rounding = Rounding(coarsest(*own) if any(own) else "", has_half_sums)
        yield from self.noise.measurements(model, tensor, index, like, rounding)

    def _check_output(self, subject: _Subject, ours: Answer, theirs: Answer) -> OutputVerdict:
        name, workload = subject.name, self._workload
        verdict = functools.partial(OutputVerdict, input_set=subject.input_set)
        limits = subject.tolerance, subject.tolerance_reason
        if name not in ours.outputs or name not in theirs.outputs:
            return verdict(Ruling(Comparison("only one of the two has it")), *limits)
        output, reference = self._arrays(subject, ours, theirs)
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
        elif subject.is_only_measured and is_like:
            # Wide values may lie outside the range that a model was quantized for.
            ruling = Ruling(Comparison(None)) if is_wide else self._measured(subject, output, reference)
        else:
            ruling = self._ruling(subject, output, reference, theirs)
            if ruling.comparison.difference and self._follows_from_ties(subject, output, reference):
                ruling = Ruling(Comparison(None, 0.0, 0.0), Note.TIES_BEFORE.of())
            if subject.is_lossy and not is_wide and output.shape == reference.shape:
                ruling = replace(ruling, loss=lost_in(output, reference))
        if is_random and ruling.comparison.difference:
            # With a seed, each engine may repeat numbers of its own.
            is_steady = self._extra.repeats(subject.label, name, subject.input_set)
            if workload.model.graph.has_seeded_draws or not is_steady:
                return unchecked(untelling=RANDOM)
        return verdict(
            self._placed(ruling, subject),
            *limits,
            untelling=_OF_VARYING_LENGTH if ruling.remark and ruling.remark.kind == Note.OTHER_LENGTH else None,
            large_noise=None if is_wide else _large_noise(subject, ruling, reference),
        )

    def _measured(self, subject: _Subject, output: Array, reference: Array) -> Ruling:
        """Measures what a lower precision loses. Only a tolerance that the user has given is applied here."""
        found = compare(output, reference, math.inf)
        if output.shape != reference.shape:
            is_counted = self._is_counted(subject.name)
            return (
                Ruling(Comparison(None), Note.OTHER_LENGTH.of(difference=found.difference))
                if is_counted
                else Ruling(found)
            )
        if subject.name in self._workload.spec.check.unordered:
            output = reordered_like(output, reference)
        loss = lost_in(output, reference)
        difference = None
        if loss.not_finite:
            difference = _finite_on_one_side(subject, output, reference)
        elif subject.tolerance_reason == "given" and (error := loss.rel_rms or 0) > subject.tolerance:
            difference = f"rel_rms {error:.2g} is above {subject.tolerance:g}"
        elif loss.labels and subject.name in self._workload.spec.check.tolerances:
            share = 1 - loss.equal_labels / loss.labels
            difference = f"{share:.0%} of its values differ" if share > subject.tolerance else None
        return Ruling(replace(found, difference=difference, rel_rms=loss.rel_rms), loss=loss)

    def _is_counted(self, name: str) -> bool:
        return any(not isinstance(size, int) for size in self._workload.model.graph.dimensions(name))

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
        place += ", computed by the export's run.py" if subject.is_exported else ""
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
        if self._is_counted(subject.name) and output.dtype == reference.dtype and output.ndim == reference.ndim:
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
        if subject.tolerance_reason == "given" and subject.precision != "exact":
            is_named = subject.name in self._workload.spec.check.tolerances
            if ruling := within_given(arrays, subject.tolerance, reference.dtype, is_named=is_named):
                return ruling
        measurements = self._measurements(subject, subject.name, reference)
        ruling = by_noise(arrays, subject.tolerance, measurements, is_quantized=subject.precision == "quantized")
        is_far = arrays.are_floats and (ruling.comparison.rel_rms or 0) > _FAR_FROM_EXPECTED
        if is_far and subject.reference == self._expected and not ruling.comparison.difference:
            return replace(ruling, remark=Undecided.FAR_FROM_EXPECTED.of(rel_rms=ruling.comparison.rel_rms))
        return ruling

    def _by_count(self, subject: _Subject, indices: Array, reference: Array) -> Ruling:
        """Judges indices by how many of them rounding changes."""
        return by_noise(Arrays(indices, reference), 0, self._measurements(subject, subject.name, reference))

    def _are_ties(self, subject: _Subject, indices: Array, reference: Array, values: Array, ranking: Ranking) -> bool:
        # A tolerance that the user gave for the indices says nothing of the values behind them.
        tolerance = TOLERANCES[subject.precision]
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
        tolerance = TOLERANCES[subject.precision]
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
