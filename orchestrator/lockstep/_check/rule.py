"""Decides whether two outputs agree, from the tolerance and from the model's rounding noise.

docs/reference/cross-check.md gives the rule. Whole arrays and stored fingerprints are both judged here.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from lockstep._base.diagnostics import Caution, Diagnostic, Note, Undecided
from lockstep._check.compare import Comparison, compare, hidden_difference
from lockstep._check.loss import Lost
from lockstep._check.rounding import Errors, Scales, could_hide_a_bug, errors_between, explains
from lockstep._schema.outputs import Noise
from lockstep_proto._tensors import Array

TOLERANCES = {"exact": 1e-4, "float32": 1e-4, "TF32": 1e-2, "float16": 1e-2, "bfloat16": 4e-2, "quantized": 5e-2}
# An error below this is no more than engines' own approximations, so no noise is measured for it.
NEAR = 1e-5
# Within the tolerance, an error is far beyond the noise only at this many times what the noise explains.
_FAR = 1.5
# Where the noise is unknown, masks or an offset must hide this many times the tolerance for a mismatch.
_GROSS = 100

# The noise from ever more runs, each with the scales that it was measured against. It is empty if it is unknown.
Measurements = Iterable[tuple[Noise, Scales]]


class Outputs(Protocol):
    """Holds an output and its reference, of one shape and dtype."""

    @property
    def are_floats(self) -> bool: ...

    def compared(self, tolerance: float) -> Comparison: ...

    def hidden(self, tolerance: float, slack: float = 0) -> str | None: ...

    def errors(self, scales: Scales, step: float) -> Errors: ...


@dataclass(frozen=True)
class Arrays:
    output: Array
    reference: Array

    @property
    def are_floats(self) -> bool:
        return self.reference.dtype.kind == "f"

    def compared(self, tolerance: float) -> Comparison:
        return compare(self.output, self.reference, tolerance)

    def hidden(self, tolerance: float, slack: float = 0) -> str | None:
        return hidden_difference(self.output, self.reference, tolerance, slack)

    def errors(self, scales: Scales, step: float) -> Errors:
        return errors_between(self.output, self.reference, scales, is_error=True, step=step)


@dataclass(frozen=True)
class Ruling:
    comparison: Comparison
    # This says why a difference is no mismatch. Whoever knows its subjects adds them.
    remark: Diagnostic | None = None
    # The noise that explains the difference could hide a bug too.
    proves_little: bool = False
    noise: Noise | None = None
    # Between two precisions, this says how much is lost.
    loss: Lost | None = None

    @property
    def severity(self) -> tuple[bool, int, float]:
        """Orders the rulings on one output, the worst last."""
        rank = ("note", "warning", "undecided").index(self.remark.severity) if self.remark else -1
        return bool(self.comparison.difference), rank, self.comparison.rel_rms or 0


def _with(comparison: Comparison, difference: str | None) -> Comparison:
    return replace(comparison, difference=difference)


def _explained(found: Comparison, noise: Noise) -> Ruling:
    note = Note.ROUNDING.of(rel_rms=found.rel_rms or 0, noise=noise.rel_rms)
    return Ruling(_with(found, None), note, proves_little=could_hide_a_bug(noise), noise=noise)


def _slack(tolerance: float) -> float:
    """Returns the share of a value that rounding is assumed to change, where the noise is unknown."""
    return tolerance / (50 if tolerance <= TOLERANCES["float32"] else 10)


def by_tolerance(outputs: Outputs, tolerance: float) -> Ruling:
    """Judges floats by a tolerance that the user has given, which has the last word."""
    found = outputs.compared(tolerance)
    hidden = None if found.difference or found.max_abs == 0 else outputs.hidden(tolerance, _slack(tolerance))
    return Ruling(found, Caution.HIDDEN_BY_TOLERANCE.of(difference=hidden) if hidden else None)


def _without_noise(outputs: Outputs, tolerance: float) -> Ruling:
    ruling = by_tolerance(outputs, tolerance)
    if not ruling.remark:
        return ruling
    difference = ruling.remark.facts["difference"]
    if outputs.hidden(min(_GROSS * tolerance, 0.5), _slack(tolerance)):
        return Ruling(_with(ruling.comparison, difference))
    return Ruling(ruling.comparison, Undecided.HIDDEN_DIFFERENCE.of(difference=difference))


def within_given(outputs: Outputs, tolerance: float, dtype: "np.dtype[Any]", *, is_named: bool) -> Ruling | None:
    """Applies the user's tolerance to integers from float arithmetic. None leaves them to the noise."""
    found = outputs.compared(0)
    if not found.difference or not tolerance:
        return Ruling(found)
    # Wider integers are mostly indices, whose rel_rms means nothing unless the user says so by name.
    applies = is_named or (dtype.kind in "iu" and dtype.itemsize <= 2)
    return Ruling(_with(found, None)) if applies and found.rel_rms and found.rel_rms <= tolerance else None


def _consult(
    outputs: Outputs, measurements: Measurements, negligible: float, step: Callable[[Noise], float], margin: float = 1
) -> tuple[Noise | None, bool]:
    """Returns the last noise that was needed, and whether it explains the errors."""
    noise, is_explained = None, False
    for noise, scales in measurements:
        errors = outputs.errors(scales, step(noise))
        is_explained = explains(noise, errors, negligible, margin) and (outputs.are_floats or noise.changed > 0)
        # Few runs know the limit badly, so they settle only an error that is no larger than their typical one.
        if is_explained and errors.rms <= noise.rel_rms * scales.overall:
            break
    return noise, is_explained


def by_noise(outputs: Outputs, tolerance: float, measurements: Measurements, *, is_quantized: bool = False) -> Ruling:
    """Judges by the default tolerance and the noise. `measurements` are drawn on only as far as that is needed."""
    found = outputs.compared(NEAR)
    if not found.difference and (found.max_abs == 0 or not (outputs.are_floats and outputs.hidden(NEAR))):
        return Ruling(found)
    if not outputs.are_floats:
        noise, is_explained = _consult(outputs, measurements, 0, lambda _: 1)
        return _explained(found, noise) if noise and is_explained else Ruling(found, noise=noise)

    def step(noise: Noise) -> float:
        return 1.01 * noise.smallest if is_quantized else 0  # One step of a quantized value can turn up anywhere.

    found = outputs.compared(tolerance)
    beyond = found.difference or outputs.hidden(tolerance)
    negligible, margin = (tolerance, 1) if beyond else (NEAR, _FAR)
    noise, is_explained = _consult(outputs, measurements, negligible, step, margin)
    if noise is None:
        return _without_noise(outputs, tolerance) if beyond else Ruling(found)
    if beyond:
        return _explained(found, noise) if is_explained else Ruling(_with(found, beyond), noise=noise)
    size = f"rel_rms {found.rel_rms:.2g}, noise {noise.rel_rms:.2g}"
    difference = f"the difference is within the tolerance, but far beyond rounding ({size})"
    if is_explained:
        return Ruling(found, proves_little=could_hide_a_bug(noise), noise=noise)
    return Ruling(_with(found, difference), noise=noise)
