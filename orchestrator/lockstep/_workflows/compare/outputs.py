"""Decides whether a backend's outputs changed between two reports."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lockstep._base.errors import UsageError
from lockstep._base.tensor_files import read_npz
from lockstep._check.compare import compare
from lockstep._check.fingerprint import fingerprint_difference, share_that_differs
from lockstep._check.rows import reordered_like
from lockstep._schema.report import Output, Result
from lockstep_proto._tensors import Array, array_sha256

_USUAL_TOLERANCE = 1e-4
# Reports do not hold the values behind indices, so a few that differ may be ties or may be a fault.
_MOST_THAT_TIES_EXPLAIN = 0.1


@dataclass
class OutputChanges:
    differences: list[str] = field(default_factory=list)
    # These are the outputs of which the reports do not hold enough.
    unknown: list[str] = field(default_factory=list)
    is_identical: bool = True


def saved_outputs(result: Result, folder: Path) -> Mapping[str, Array]:
    """Returns the outputs that --save-outputs left beside the report, and that no later run has overwritten."""
    if not result.outputs_file or not (folder / result.outputs_file).is_file():
        return {}
    arrays = read_npz(folder / result.outputs_file, "the saved outputs")
    hashes = {output.name: output.sha256 for output in result.outputs}
    return {name: array for name, array in arrays.items() if array_sha256(array) == hashes.get(name)}


def _differences(
    old: Output, new: Output, input_sets: Sequence[int], tolerance: float, whole: Sequence[Array]
) -> Iterator[str | None]:
    if len(whole) == 2:
        was, now = whole
        yield compare(reordered_like(now, was) if old.fingerprints[0].sorted else now, was, tolerance).difference
    for index in input_sets:
        try:
            difference = fingerprint_difference(new.fingerprints[index], old.fingerprints[index], old.dtype, tolerance)
        except ValueError as error:
            raise UsageError(f"a report's fingerprint of output {old.name!r} is damaged: {error}") from error
        yield difference and f"{difference} (input set {index + 1})" if index else difference


def output_changes(
    old: Result,
    new: Result,
    input_sets: Sequence[int],
    tolerances: Mapping[str | None, float],
    saved: Sequence[Mapping[str, Array]],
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
        own = max((o.own_tolerance for o in (was, now) if o.own_tolerance is not None), default=_USUAL_TOLERANCE)
        tolerance = tolerances.get(name, tolerances.get(None, own))
        whole = [arrays[name] for arrays in saved if name in arrays]
        if difference := next(filter(None, _differences(was, now, shared, tolerance, whole)), None):
            shares = (share_that_differs(now.fingerprints[i], was.fingerprints[i], was.dtype) for i in shared)
            if was.ranking and max(shares) <= _MOST_THAT_TIES_EXPLAIN:
                found.unknown.append(name)
            else:
                found.differences.append(f"output {name!r}: {difference}")
        hashes = [(was.fingerprints[i].sha256, now.fingerprints[i].sha256) for i in shared]
        found.is_identical &= was.sha256 == now.sha256 and all(one == other for one, other in hashes)
    if not found.differences and all(output.random for output in old.outputs):
        found.unknown += before
    return found
