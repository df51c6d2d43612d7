"""Judges one output of two backends on one input set."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from lockstep._base.diagnostics import Note, Undecided
from lockstep._check.answers import Answer, ExtraRuns, OutputVerdict, Subject
from lockstep._check.compare import Comparison, compare, has_non_finite
from lockstep._check.loss import lost_in
from lockstep._check.noise_source import NoiseSource
from lockstep._check.padding import without_padding
from lockstep._check.precisions import coarsest, file_precision
from lockstep._check.rounding import Scales
from lockstep._check.rows import reordered_like
from lockstep._check.rule import TOLERANCES, Arrays, Ruling, by_noise, by_tolerance, within_given
from lockstep._check.ties import Ranking, only_ties_differ, ranking_behind, rankings_before
from lockstep._engines.discovery import sums_in_half
from lockstep._onnx.noisy import Rounding
from lockstep._schema.outputs import Noise
from lockstep._workload.workload import Workload
from lockstep_proto._spill import LARGE_BYTES
from lockstep_proto._tensors import Array

# These are reasons why an output was not compared.
RANDOM, _OF_VARYING_LENGTH = "random", "of a length that rounding changes"
# Against the user's own outputs, an error above this is never a pass, however large the noise is.
_FAR_FROM_EXPECTED = 0.25
# Where the noise is unknown, a bug could hide in an error of this size.
WEAK_ERROR = 2.0**-7


def _finite_on_one_side(subject: Subject, output: Array, reference: Array) -> str:
    label, array = (subject.label, output) if has_non_finite(output) else (subject.reference, reference)
    count = array.size - int(np.isfinite(array).sum())
    return f"it is finite on one side only: {label} gives NaN or infinity in {count} of {array.size} places"


def _kind(array: Array) -> str:
    return (
        "integer"
        if array.dtype.name in ("int32", "int64")
        else "float"
        if array.dtype.kind == "f"
        else array.dtype.name
    )


def _large_noise(subject: Subject, ruling: Ruling, reference: Array) -> float | None:
    """Returns the size of what passes as rounding, if a bug could hide in that."""
    if ruling.noise:
        return ruling.noise.rel_rms if ruling.proves_little else None
    error = ruling.comparison.rel_rms or 0
    is_unexplained = subject.tolerance_reason != "given" and reference.dtype.kind == "f" and error >= WEAK_ERROR
    return error if is_unexplained and not ruling.comparison.difference else None


class OutputJudge:
    def __init__(
        self,
        workload: Workload,
        extra: ExtraRuns,
        own_precisions: Mapping[str, str],
        engines: Mapping[str, str],
        expected: str | None,
    ) -> None:
        self._workload, self._extra, self._own_precisions = workload, extra, own_precisions
        self._engines, self._expected = engines, expected
        self.noise = NoiseSource(workload.input_sets, extra.noisy)

    def unpadded(self, name: str, input_set: int, array: Array) -> Array:
        inputs = self._workload.input_sets[input_set]
        return without_padding(self._workload.model_on(inputs).graph, inputs, name, array)

    def arrays(self, subject: Subject, ours: Answer, theirs: Answer) -> tuple[Array, Array]:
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

    def _measurements(self, subject: Subject, tensor: str, like: Array) -> Iterator[tuple[Noise, Scales]]:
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

    def verdict(self, subject: Subject, ours: Answer, theirs: Answer) -> OutputVerdict:
        name, workload = subject.name, self._workload
        verdict = functools.partial(OutputVerdict, input_set=subject.input_set)
        limits = subject.tolerance, subject.tolerance_reason
        if name not in ours.outputs or name not in theirs.outputs:
            return verdict(Ruling(Comparison("only one of the two has it")), *limits)
        output, reference = self.arrays(subject, ours, theirs)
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

    def _measured(self, subject: Subject, output: Array, reference: Array) -> Ruling:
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

    def _is_out_of_range(self, subject: Subject) -> bool:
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

    def _placed(self, ruling: Ruling, subject: Subject) -> Ruling:
        """Says on which input set a difference lies."""
        if not (difference := ruling.comparison.difference):
            return ruling
        workload = self._workload
        title = "".join(workload.titles[subject.input_set :][:1]) or f"input set {subject.input_set + 1}"
        place = f" ({title})" if len(workload.input_sets) > 1 else ""
        place += ", computed under load" if subject.is_under_load else ""
        place += ", computed by the export's run.py" if subject.is_exported else ""
        return replace(ruling, comparison=replace(ruling.comparison, difference=difference + place))

    def _ruling(self, subject: Subject, output: Array, reference: Array, theirs: Answer) -> Ruling:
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

    def _of_other_shape(self, subject: Subject, output: Array, reference: Array) -> Ruling:
        """Lets the number of detections and the like differ, if rounding changes it as much."""
        found = compare(output, reference, 0)
        if self._is_counted(subject.name) and output.dtype == reference.dtype and output.ndim == reference.ndim:
            like = max(reference, output, key=lambda x: bool(x.size))
            for noise, _ in self._measurements(subject, subject.name, like):
                if 0 < abs(output.size - reference.size) <= noise.size_range:
                    note = Note.OTHER_LENGTH.of(difference=found.difference)
                    return Ruling(Comparison(None), note, proves_little=True, noise=noise)
        return Ruling(found)

    def _of_values(self, subject: Subject, output: Array, reference: Array) -> Ruling:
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

    def _by_count(self, subject: Subject, indices: Array, reference: Array) -> Ruling:
        """Judges indices by how many of them rounding changes."""
        return by_noise(Arrays(indices, reference), 0, self._measurements(subject, subject.name, reference))

    def _are_ties(self, subject: Subject, indices: Array, reference: Array, values: Array, ranking: Ranking) -> bool:
        # A tolerance that the user gave for the indices says nothing of the values behind them.
        tolerance = TOLERANCES[subject.precision]
        if only_ties_differ(indices, reference, values, ranking.axis, tolerance):
            return True
        # The noise of the values is that of the most sensitive one, so the indices must also change seldom enough.
        return not self._by_count(subject, indices, reference).comparison.difference and any(
            only_ties_differ(indices, reference, values, ranking.axis, tolerance, 2 * noise.largest)
            for noise, _ in self._measurements(subject, ranking.values, values)
        )

    def _follows_from_ties(self, subject: Subject, output: Array, reference: Array) -> bool:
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
