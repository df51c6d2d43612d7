"""Tells what kind of data a case's --inputs hold."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path

from lockstep._base.errors import UsageError
from lockstep._config.specs import CaseSpec
from lockstep._data.samples import kind_of, label_key, tables


def holds_rows(spec: CaseSpec, input_names: Sequence[str]) -> bool:
    """Says whether arrays are samples along their first axis, and not one input set."""
    if spec.check.needs_labels:
        return True
    # The reader of whole sets says best what is wrong with a file.
    with contextlib.suppress(UsageError):
        for _, arrays in tables(spec.inputs.sources, input_names):
            sizes = {rows.shape[:1] for rows in arrays.values()}
            is_longer = min(sizes, default=()) > (spec.inputs.shape.batch_size or math.inf,)
            return len(sizes) == 1 and (is_longer or label_key(arrays, input_names) is not None)
    return False


def data_kind(spec: CaseSpec) -> str:
    suffixes = spec.inputs.image_suffixes
    kinds = {kind_of(one, suffixes) if isinstance(one, Path) else "sets" for one in spec.inputs.sources}
    if len(kinds) > 1:
        raise UsageError("--inputs are of different kinds: give one kind at a time")
    return kinds.pop()
