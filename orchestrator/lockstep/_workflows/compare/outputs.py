"""Decides whether a backend's outputs changed between two reports."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lockstep._base.errors import UsageError
from lockstep._base.tensor_files import read_npz
from lockstep._check.compare import Comparison
from lockstep._check.fingerprint import outputs_in, scales_in, share_that_differs
from lockstep._check.rounding import Scales
from lockstep._check.rows import reordered_like
from lockstep._check.rule import TOLERANCES, Arrays, Measurements, Outputs, Ruling, by_noise, by_tolerance, within_given
from lockstep._schema.report import Case, Noise, Output, Result
from lockstep_proto._tensors import Array, array_sha256

# Reports do not hold the values behind indices, so a few that differ may be ties or may be a fault.
_MOST_THAT_TIES_EXPLAIN = 0.1


@dataclass
class OutputChanges:
    differences: list[str] = field(default_factory=list)
    # These are the outputs of which the reports do not hold enough.
    unknown: list[str] = field(default_factory=list)
    # These differences are within the tolerance, and yet no rounding.
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_identical: bool = True


def saved_outputs(result: Result, folder: Path) -> Mapping[str, Array]:
    """Returns the outputs that --save-outputs left beside the report, and that no later run has overwritten."""
    if not result.outputs_file or not (folder / result.outputs_file).is_file():
        return {}
    arrays = read_npz(folder / result.outputs_file, "the saved outputs")
    hashes = {output.name: output.sha256 for output in result.outputs}
    return {name: array for name, array in arrays.items() if array_sha256(array) == hashes.get(name)}


@dataclass(frozen=True)
class StoredNoise:
    """Holds the noise that a run has measured, and the outputs that its scales come from."""

    noise: Sequence[Noise] = ()
    outputs: Sequence[Output] = ()

    @staticmethod
    def of(model_sha256: str | None, *cases: Case) -> "StoredNoise":
        """Takes it from the first of the cases that has any for this model."""
        for case in cases:
            results = [one for one in case.results if one.outputs and one.model_sha256 == model_sha256]
            if case.noise and results and case.model_sha256 == model_sha256:
                return StoredNoise(case.noise, results[0].outputs)
        return StoredNoise()

    def measurements(self, like: Output, input_set: int, whole: Array | None = None) -> Measurements:
        own = (
            x for x in self.outputs if (x.name, x.dtype) == (like.name, like.dtype) and input_set < len(x.fingerprints)
        )
        for output in own:
            found = output.fingerprints[input_set]
            for noise in self.noise:
                if (noise.output, noise.input_set, found.shape) == (
                    like.name,
                    input_set,
                    like.fingerprints[input_set].shape,
                ):
                    yield noise, scales_in(found.unpadded or found, like.dtype) if whole is None else Scales.of(whole)


def _rulings(
    old: Output,
    new: Output,
    input_sets: Sequence[int],
    tolerances: Mapping[str | None, float],
    whole: Sequence[Array],
    noise: StoredNoise,
) -> Iterator[tuple[int, Ruling]]:
    """Yields a ruling for each input set, with its index."""
    given = tolerances.get(old.name, tolerances.get(None))
    own = [one.own_tolerance for one in (old, new) if one.own_tolerance is not None]
    tolerance = max(own, default=TOLERANCES["float32"]) if given is None else given
    # The first reports say that a tolerance was given only beside a comparison.
    was_given = any(one.tolerance_given or one.tolerance_reason == "given" for one in (old, new))
    is_given = given is not None or was_given or tolerance not in TOLERANCES.values()

    def judge(outputs: Outputs, measurements: Measurements) -> Ruling:
        if is_given and outputs.are_floats:
            return by_tolerance(outputs, tolerance)
        if is_given and (old.inexact or new.inexact):
            ruling = within_given(outputs, tolerance, np.dtype(old.dtype), is_named=old.name in tolerances)
            if ruling:
                return ruling
        return by_noise(outputs, tolerance, measurements, is_quantized=tolerance == TOLERANCES["quantized"])

    first = old.fingerprints[0]
    if len(whole) == 2 and whole[0].shape == whole[1].shape and not first.unpadded:
        was, now = whole
        yield 0, judge(Arrays(reordered_like(now, was) if first.sorted else now, was), noise.measurements(old, 0, was))
    for index in input_sets:
        before, after = old.fingerprints[index], new.fingerprints[index]
        if before.unpadded and after.unpadded:
            before, after = before.unpadded, after.unpadded
        if before.shape != after.shape:
            yield index, Ruling(Comparison(f"its shape is {after.shape}, not {before.shape}"))
        elif before.sha256 != after.sha256:
            try:
                ruling = judge(outputs_in(after, before, old.dtype), noise.measurements(old, index))
            except ValueError as error:
                raise UsageError(f"a report's fingerprint of output {old.name!r} is damaged: {error}") from error
            if ruling.note and bool(before.sketch) != bool(after.sketch):  # The first reports sketch no integers.
                ruling = Ruling(
                    ruling.comparison, doubt="its values differ, and one report holds only a sample of them"
                )
            yield index, ruling


def _record(found: OutputChanges, name: str, ruling: Ruling, input_set: int) -> None:
    place = f" (input set {input_set + 1})" if input_set else ""
    if ruling.comparison.difference:
        found.differences.append(f"output {name!r}: {ruling.comparison.difference}{place}")
    elif ruling.doubt:
        found.doubts.append(f"output {name!r}: {ruling.doubt}{place}")
    elif ruling.note:
        weak = ", so agreeing on it proves little" if ruling.proves_little else ""
        found.notes.append(f"output {name!r}: {ruling.note}{weak}")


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
            found.differences.append(f"output {name!r} is {'gone' if name in before else 'new'}")
            continue
        was, now = before[name], after[name]
        if was.dtype != now.dtype:
            found.differences.append(f"output {name!r}: its dtype is {now.dtype}, not {was.dtype}")
        if was.dtype != now.dtype or was.random or now.random:
            continue
        shared = [index for index in input_sets if index < min(len(was.fingerprints), len(now.fingerprints))]
        if not shared or was.fingerprints[0].sorted != now.fingerprints[0].sorted:
            if was.shape != now.shape:
                found.differences.append(f"output {name!r}: its shape is {now.shape}, not {was.shape}")
            elif not was.sha256 or was.sha256 != now.sha256:
                found.unknown.append(name)
            continue
        whole = [arrays[name] for arrays in saved if name in arrays]
        rulings = _rulings(was, now, shared, tolerances, whole, noise)
        ranks = (((bool(x.comparison.difference), bool(x.doubt), bool(x.note)), i, x) for i, x in rulings)
        if worst := max(ranks, key=lambda one: one[0], default=None):
            shares = (share_that_differs(now.fingerprints[i], was.fingerprints[i], was.dtype) for i in shared)
            if worst[2].comparison.difference and was.ranking and max(shares) <= _MOST_THAT_TIES_EXPLAIN:
                found.unknown.append(name)
            else:
                _record(found, name, worst[2], worst[1])
        hashes = [(was.fingerprints[i].sha256, now.fingerprints[i].sha256) for i in shared]
        found.is_identical &= was.sha256 == now.sha256 and all(one == other for one, other in hashes)
    if not found.differences and all(output.random for output in old.outputs):
        found.unknown += before
    return found
