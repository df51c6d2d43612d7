"""Says whether agreeing on an output is evidence that two backends compute the same."""

from collections.abc import Callable, Mapping

import numpy as np

from lockstep._check.blocks import blocks
from lockstep_proto._tensors import Array


def _is_all(array: Array, test: Callable[[Array], Array]) -> bool:
    return all(test(block).all() for _, [block] in blocks(np.atleast_1d(array)))


def _sameness(array: Array) -> str | None:
    if not array.size:
        return "empty"
    if array.dtype.kind == "f" and _is_all(array, np.isnan):
        return "all NaN"
    if array.dtype.kind == "f" and _is_all(array, lambda block: ~np.isfinite(block)):
        return "not finite"
    return "constant" if array.size > 1 and _is_all(array, lambda block: block == array.flat[0]) else None


def why_untelling(outputs: Mapping[int, Array], *, is_expected: bool = False) -> str | None:
    """Says why quite different models would give this output too. `outputs` are keyed by input set."""
    reasons = [*map(_sameness, outputs.values())]
    if not reasons or not all(reasons):
        return None
    if is_expected and set(reasons) != {"all NaN"}:  # The user has asked for just these values.
        return None
    constants = {x.flat[0].item() for x, reason in zip(outputs.values(), reasons, strict=True) if reason == "constant"}
    # A constant tells something if it follows the inputs, or if it is a computed value for the only input there is.
    is_telling = len(constants) > 1 or (len(outputs) == 1 and bool(constants - {0, 1}))
    return None if is_telling else reasons[0]
