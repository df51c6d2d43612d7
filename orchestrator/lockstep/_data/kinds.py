"""Tells what kind of data a case's --inputs hold."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from lockstep._base.errors import UsageError
from lockstep._config.specs import CaseSpec
from lockstep._data.samples import kind_of, label_key, tables
from lockstep._onnx.model import Model, ModelInput
from lockstep_proto._tensors import TEXT

_AUDIO_NAMES = ("input_values", "input_features")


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


def _kinds_taken(spec: ModelInput) -> Iterator[str]:
    dims = spec.dims or ()
    if spec.dtype == TEXT or (spec.dtype in ("int32", "int64") and len(dims) == 2):
        yield "texts"
    is_flat_image = len(dims) == 2 and isinstance(dims[1], int) and any(math.sqrt(dims[1] / n) % 1 == 0 for n in (1, 3))
    if spec.name not in _AUDIO_NAMES and (len(dims) in (3, 4) or is_flat_image):
        yield "images"
    if spec.dtype[0] == "f" and (spec.name in _AUDIO_NAMES or 1 <= len(dims) <= 3):
        yield "recordings"


def data_kind(spec: CaseSpec, model: Model | None = None) -> str:
    """In a folder with several kinds of file, the model's inputs decide."""
    inputs = model.inputs if model else ()
    taken = {kind for one in inputs for kind in _kinds_taken(one)}
    if not inputs or any(one.dims is None for one in inputs):
        taken |= {"images", "recordings"}
    suffixes = spec.inputs.image_suffixes
    kinds = {
        kind_of(one, suffixes, {*taken, "sets"}) if isinstance(one, Path) else "sets" for one in spec.inputs.sources
    }
    if len(kinds) > 1:
        raise UsageError("--inputs are of different kinds: give one kind at a time")
    return kinds.pop()
