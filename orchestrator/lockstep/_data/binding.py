"""Matches given arrays to what a model takes and gives."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import UsageError, choices
from lockstep._base.text import listed
from lockstep._data.input_sets import GivenSet
from lockstep._onnx.model import Model, ModelInput
from lockstep._onnx.shapes import expected_text
from lockstep_proto._tensors import TEXT, Array


def _takes(model: Model) -> str:
    return listed([f"{spec.name!r} ({expected_text(spec)})" for spec in model.inputs[:8]]) or "no input"


def converted(array: Array, spec: ModelInput, where: str, notes: list[Diagnostic]) -> Array:
    """Converts an array to the model's dtype, if its values survive that or are only rounded. Either is noted."""
    if array.dtype.name == spec.dtype:
        return array
    if TEXT in (array.dtype.name, spec.dtype):
        held = "text" if array.dtype.name == TEXT else "numbers"
        raise UsageError(f"{where}: {spec.name!r} holds {held}, but the model takes {expected_text(spec)}")
    with np.errstate(all="ignore"):
        cast = array.astype(spec.dtype)
        comes_back = np.array_equal(cast.astype(array.dtype), array, equal_nan=True)
        is_exact = comes_back and np.array_equal(cast < 0, array < 0)
    is_rounding = array.dtype.kind == cast.dtype.kind == "f" and np.array_equal(np.isinf(array), np.isinf(cast))
    if not (is_exact or is_rounding):
        raise UsageError(f"{where}: {spec.name!r} is {array.dtype}, and its values do not fit the model's {spec.dtype}")
    kind = Note.CONVERTED_INPUT if is_exact else Note.ROUNDED_INPUT
    note = kind.of(name=spec.name, old=str(array.dtype), new=spec.dtype)
    if note not in notes:
        notes.append(note)
    return cast


def _renamed(arrays: Mapping[str, Array], names: Sequence[str], is_ordered: bool) -> Mapping[str, Array]:
    if len(arrays) == len(names) and not arrays.keys() & set(names) and (is_ordered or "" in arrays):
        return dict(zip(names, arrays.values(), strict=True))
    return arrays


def merged(sets: Sequence[GivenSet], model: Model) -> Sequence[GivenSet]:
    """Merges bare arrays into one set, named by their files, for a model with several inputs."""
    if len(model.inputs) < 2 or not all(one.title and "" in one.arrays for one in sets):
        return sets
    return [GivenSet(", ".join(one.title for one in sets), {Path(one.title).stem: one.arrays[""] for one in sets})]


def bind_inputs(given: GivenSet, model: Model, notes: list[Diagnostic]) -> dict[str, Array]:
    names, where = [spec.name for spec in model.inputs], f"--inputs {given.title}".strip()
    arrays = _renamed(given.arrays, names, given.is_ordered)
    for name in arrays:
        if name not in names:
            advice = f"{choices(name, names)} " if choices(name, names).endswith("?") else ""
            raise UsageError(f"{where}: the model has no input {name!r}: {advice}It takes {_takes(model)}")
    for spec in model.inputs:
        if spec.name not in arrays:
            raise UsageError(f"{where} lacks {spec.name!r}, which the model takes as {expected_text(spec)}")
    return {spec.name: converted(arrays[spec.name], spec, where, notes) for spec in model.inputs}


def bind_outputs(arrays: Mapping[str, Array], model: Model, where: str, *, is_ordered: bool) -> dict[str, Array]:
    arrays = _renamed(arrays, model.all_outputs or model.outputs, is_ordered)
    for name in arrays:
        if name not in (*model.outputs, *model.all_outputs):
            raise UsageError(f"{where}: the model has no output {name!r}: {choices(name, model.outputs)}")
        if arrays[name].dtype.name == TEXT:
            raise UsageError(f"{where}: {name!r} holds text, and only numbers or booleans can be expected")
    if missing := [name for name in model.outputs if name not in arrays]:
        raise UsageError(f"{where} lacks the model's output {missing[0]!r}")
    return {name: arrays[name] for name in model.outputs}
