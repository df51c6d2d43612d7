"""Decides whether a backend's outputs changed between two reports."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from lockstep._base.diagnostics import Caution, Diagnostic, Finding, Undecided, of_kind
from lockstep._base.errors import UsageError
from lockstep._base.tensor_files import read_npz
from lockstep._check.compare import Comparison
from lockstep._check.fingerprint import outputs_in, scales_in, share_that_differs
from lockstep._check.rounding import Scales
from lockstep._check.rows import reordered_like
from lockstep._check.rule import TOLERANCES, Arrays, Measurements, Outputs, Ruling, by_noise, by_tolerance, within_given
from lockstep._schema.outputs import Fingerprint, Noise, Output
from lockstep._schema.report import Case, Result
from lockstep_proto._tensors import Array, array_sha256

# Reports do not hold the values behind indices, so a few that differ may be ties or may be a fault.
_MOST_THAT_TIES_EXPLAIN = 0.1


# Scores have no stored noise, so only an error of this many times the tolerance is beyond doubt.
_GROSS_IN_SCORES, _MOST_IN_SCORES = 100, 0.5


@dataclass
class OutputChanges:
    diagnostics: list[Diagnostic] = field(default_factory=list)
    is_identical: bool = True

    @property
    def has_changed(self) -> bool:
        return bool(of_kind(self.diagnostics, Finding.OUTPUT_CHANGED))


def _by_set(result: Result, output: Output) -> dict[int, Fingerprint]:
    """Keys an output's fingerprints by input set. A set that was skipped has none."""
    indices = (index for index in itertools.count() if index not in result.skipped_sets)
    return dict(zip(indices, output.fingerprints, strict=False))


def saved_outputs(result: Result, folder: Path) -> Mapping[str, Array]:
    """Returns the outputs that --save-outputs left beside the report, and that no later run has overwritten."""
    if not result.outputs_file or not (folder / result.outputs_file).is_file():
        return {}
    arrays = read_npz(folder / result.outputs_file, "the saved outputs")
    hashes = {output.name: output.sha256 for output in result.outputs}
    return {name: array for name, array in arrays.items() if array_sha256(array) == hashes.get(name)}


@dataclass(frozen=True)
class StoredNoise:
    """Holds the noise that a run has measured, and the result that its scales come from."""

    noise: Sequence[Noise] = ()
    result: Result | None = None

    @staticmethod
    def of(model_sha256: str | None, *cases: Case) -> "StoredNoise":
        """Takes it from the first of the cases that has any for this model."""
        for case in cases:
            results = [one for one in case.results if one.outputs and one.model_sha256 == model_sha256]
            if case.noise and results and case.model_sha256 == model_sha256:
                return StoredNoise(case.noise, results[0])
        return StoredNoise()

    def measurements(
        self, like: Output, input_set: int, shape: Sequence[int], whole: Array | None = None
    ) -> Measurements:
        for output in self.result.outputs if self.result else ():
            assert self.result
            found = _by_set(self.result, output).get(input_set)
            if found and (output.name, output.dtype, found.shape) == (like.name, like.dtype, [*shape]):
                for noise in (one for one in self.noise if (one.output, one.input_set) == (like.name, input_set)):
                    yield noise, scales_in(found.unpadded or found, like.dtype) if whole is None else Scales.of(whole)


class _OutputComparer:
    """Compares one output of two results."""

    def __init__(self, old: Output, new: Output, tolerances: Mapping[str | None, float], noise: StoredNoise) -> None:
        self._old, self._new, self._noise = old, new, noise
        self._is_named = old.name in tolerances
        given = tolerances.get(old.name, tolerances.get(None))
        own = [one.own_tolerance for one in (old, new) if one.own_tolerance is not None]
        self._tolerance = max(own, default=TOLERANCES["float32"]) if given is None else given
        # The first reports say that a tolerance was given only beside a comparison.
        was_given = any(one.tolerance_given or one.tolerance_reason == "given" for one in (old, new))
        self._is_given = given is not None or was_given or self._tolerance not in TOLERANCES.values()

    def _judge(self, outputs: Outputs, measurements: Measurements) -> Ruling:
        tolerance = self._tolerance
        if self._is_given and outputs.are_floats:
            return by_tolerance(outputs, tolerance)
        if self._is_given and (self._old.inexact or self._new.inexact):
            ruling = within_given(outputs, tolerance, np.dtype(self._old.dtype), is_named=self._is_named)
            if ruling:
                return ruling
        return by_noise(outputs, tolerance, measurements, is_quantized=tolerance == TOLERANCES["quantized"])

    def _samples(self, after: Fingerprint, before: Fingerprint, dtype: str) -> Outputs:
        try:
            return outputs_in(after, before, dtype)
        except ValueError as error:
            raise UsageError(f"a report's fingerprint of output {self._old.name!r} is damaged: {error}") from error

    def of_whole(self, was: Array, now: Array) -> Ruling:
        arrays = Arrays(reordered_like(now, was) if self._old.fingerprints[0].sorted else now, was)
        return self._judge(arrays, self._noise.measurements(self._old, 0, was.shape, was))

    def of_set(self, index: int, before: Fingerprint, after: Fingerprint) -> Ruling:
        if before.finite is not None:
            if before.finite != after.finite:
                return _differs("it is finite on one side only, on large values")
            return Ruling(Comparison(None))
        ruling = self._of_values(index, before, after)
        if ruling.comparison.difference or not (before.saturated or after.saturated):
            return ruling
        of_scores = self._of_scores(before.scores, after.scores)
        return of_scores if of_scores.comparison.difference or of_scores.remark else ruling

    def _of_values(self, index: int, before: Fingerprint, after: Fingerprint) -> Ruling:
        if before.unpadded and after.unpadded:
            before, after = before.unpadded, after.unpadded
        if before.shape != after.shape:
            return _differs(f"its shape is {after.shape}, not {before.shape}")
        if before.sha256 == after.sha256:
            return Ruling(Comparison(None))
        measurements = self._noise.measurements(self._old, index, before.shape)
        ruling = self._judge(self._samples(after, before, self._old.dtype), measurements)
        if ruling.noise and ruling.remark and bool(before.sketch) != bool(after.sketch):
            return _unknown("one report holds only a sample of it")  # The first reports sketch no integers.
        return ruling

    def _of_scores(self, before: Fingerprint | None, after: Fingerprint | None) -> Ruling:
        if not before or not after or before.shape != after.shape:
            return Ruling(Comparison(None), None if self._is_given else Undecided.SCORES_UNKNOWN.of())
        scores = self._samples(after, before, "float32")
        ruling = self._judge(scores, ())
        if not (difference := ruling.comparison.difference):
            return ruling
        gross = min(_GROSS_IN_SCORES * self._tolerance, _MOST_IN_SCORES)
        if self._is_given or scores.compared(gross).difference or scores.hidden(gross):
            return _differs(f"in the scores behind it, {difference}")
        return _unknown("rounding may or may not explain the change of the scores behind it")


def _differs(difference: str) -> Ruling:
    return Ruling(Comparison(difference))


def _unknown(reason: str) -> Ruling:
    return Ruling(Comparison(None), Undecided.OUTPUT_UNKNOWN.of(reason=reason))


def _diagnostics(name: str, ruling: Ruling, input_set: int = 0) -> Iterator[Diagnostic]:
    if difference := ruling.comparison.difference:
        place = f" (input set {input_set + 1})" if input_set else ""
        yield Finding.OUTPUT_CHANGED.of(output=name, difference=difference + place)
    elif ruling.remark:
        yield replace(ruling.remark, output=name)
    if ruling.proves_little and ruling.noise:
        yield Caution.LARGE_NOISE.of(output=name, noise=ruling.noise.rel_rms, is_generated=False)


def _untelling(output: Output) -> str | None:
    if output.random:
        return "random"
    # Earlier reports show only that no value was a number.
    return output.untelling or ("all NaN" if "rms" in output.model_fields_set and output.rms is None else None)


def output_changes(
    old: Result,
    new: Result,
    input_sets: Sequence[int],
    tolerances: Mapping[str | None, float],
    saved: Sequence[Mapping[str, Array]],
    noise: StoredNoise,
) -> OutputChanges:
    """Compares outputs on `input_sets`, which both runs had. `saved` holds the old and new whole outputs, if any."""
    found = OutputChanges()
    before, after = ({output.name: output for output in result.outputs} for result in (old, new))
    for name in before | after:
        if name not in before or name not in after:
            found.diagnostics += _diagnostics(name, _differs(f"it is {'gone' if name in before else 'new'}"))
            continue
        was, now = before[name], after[name]
        if was.dtype != now.dtype:
            found.diagnostics += _diagnostics(name, _differs(f"its dtype is {now.dtype}, not {was.dtype}"))
        if was.dtype != now.dtype or was.random or now.random:
            continue
        olds, news = _by_set(old, was), _by_set(new, now)
        shared = {index: (olds[index], news[index]) for index in input_sets if index in olds and index in news}
        if not shared or was.fingerprints[0].sorted != now.fingerprints[0].sorted:
            if was.shape != now.shape:
                found.diagnostics += _diagnostics(name, _differs(f"its shape is {now.shape}, not {was.shape}"))
            elif not was.sha256 or was.sha256 != now.sha256:
                found.diagnostics += _diagnostics(name, _unknown("they hold no fingerprints of it that match"))
            continue
        comparer = _OutputComparer(was, now, tolerances, noise)
        rulings = [(index, comparer.of_set(index, *pair)) for index, pair in shared.items()]
        whole = [arrays[name] for arrays in saved if name in arrays]
        if len(whole) == 2 and whole[0].shape == whole[1].shape and not was.fingerprints[0].unpadded:
            rulings.insert(0, (0, comparer.of_whole(*whole)))
        index, worst = max(rulings, key=lambda one: one[1].severity)
        if worst.comparison.difference and was.ranking and _may_be_ties(shared.values(), was.dtype):
            worst = _unknown("ties could explain the indices that differ")
        found.diagnostics += _diagnostics(name, worst, index)
        found.is_identical &= was.sha256 == now.sha256 and all(x.sha256 == y.sha256 for x, y in shared.values())
    reasons = [_untelling(after.get(name, output)) or _untelling(output) for name, output in before.items()]
    if all(reasons) and not found.has_changed:
        found.diagnostics.append(Undecided.NO_EVIDENCE.of("old", "new", reasons=[*dict.fromkeys(reasons)]))
    return found


def _may_be_ties(pairs: Iterable[tuple[Fingerprint, Fingerprint]], dtype: str) -> bool:
    return all(share_that_differs(new, old, dtype) <= _MOST_THAT_TIES_EXPLAIN for old, new in pairs)
