"""Finds out whether padding changes a model's results, by running it with and without on the plain engine."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lockstep._base.cache import cached_file, fingerprint
from lockstep._base.errors import BackendFailure
from lockstep._check.compare import compare
from lockstep._check.padding import without_padding
from lockstep._check.rule import TOLERANCES
from lockstep._engines.discovery import plain_engine
from lockstep._onnx.model import Model
from lockstep._onnx.precision import computes_in_half
from lockstep._runtime.session import Session
from lockstep._workload.trials import Trials
from lockstep_common.padding import Padding, Shapes, fits, padded, shapes_of, unpadded
from lockstep_proto._blobs import file_sha256
from lockstep_proto._tensors import Tensors, set_sha256

# Zeros can leave a maximum as it is by luck. So floats are also padded with this many times their largest value.
_JUNK = 8
# The first of these sizes that the model accepts is tried too, since padding outweighs a short input most.
_SHORT_SIZES = (2, 8, 32, 128, 512, 2048)


def _cuts(own: Tensors, wide: Tensors, shapes: Shapes, bucket: Shapes) -> list[dict[str, Any]]:
    """Returns the axes of outputs that have grown just as an axis of an input has."""
    grown = {
        pair: {"input": name, "input_axis": axis}
        for name in shapes
        for axis, pair in enumerate(zip(shapes[name], bucket[name], strict=True))
        if pair[0] != pair[1]
    }
    return [
        {"name": name, "axis": axis, **grown[pair]}
        for name, array in own.items()
        for axis, pair in enumerate(zip(array.shape, wide[name].shape, strict=False))
        if pair in grown
    ]


def _with_junk(padding: Padding, inputs: Tensors) -> Padding | None:
    def is_signal(name: str) -> bool:
        return inputs[name].dtype.kind == "f" and "mask" not in name.lower()

    filled = [
        {**one, "fill": _JUNK * float(np.abs(inputs[one["name"]]).max(initial=1))} if is_signal(one["name"]) else one
        for one in padding["inputs"]
    ]
    return {**padding, "inputs": filled} if filled != padding["inputs"] else None


def _are_alike(model: Model, inputs: Tensors, own: Tensors, cut: Tensors) -> bool:
    tolerance = TOLERANCES["float16" if computes_in_half(model.graph) else "float32"]
    for name in model.outputs:
        ours, theirs = (without_padding(model.graph, inputs, name, outputs[name]) for outputs in (cut, own))
        if compare(ours, theirs, tolerance).difference:
            return False
    return True


def _shortest(session: Session, inputs: Tensors, padding: Padding) -> list[Tensors]:
    """Returns the start of these inputs, or nothing if the model accepts no shorter one."""
    for size in _SHORT_SIZES:
        short = dict(inputs)
        for name, axis in ((one["name"], axis) for one in padding["inputs"] for axis in one["axes"]):
            short[name] = short[name].take(range(min(size, short[name].shape[axis])), axis)
        with contextlib.suppress(BackendFailure):
            session.infer(short)
            return [short]
    return []


def _tried(
    session: Session, model: Model, input_sets: Sequence[Tensors], buckets: Sequence[Shapes], padding: Padding
) -> Padding | None:
    def bucket_for(inputs: Tensors) -> Shapes | None:
        shapes = shapes_of(inputs)
        return next((one for one in buckets if one != shapes and fits(shapes, one, padding)), None)

    if not (smaller := [*filter(bucket_for, input_sets)]):
        return None
    cuts: dict[object, Mapping[str, Any]] = {}
    for inputs in (*smaller, *_shortest(session, smaller[0], padding)):
        own, shapes, bucket = session.infer(inputs), shapes_of(inputs), bucket_for(inputs) or {}
        for filling in filter(None, [padding, _with_junk(padding, inputs) if inputs is smaller[0] else None]):
            wide = session.infer(padded(inputs, bucket, filling))
            cuts = {(one["name"], one["axis"]): one for one in _cuts(own, wide, shapes, bucket)} | cuts
            if not _are_alike(model, inputs, own, unpadded(wide, shapes, {"outputs": [*cuts.values()]})):
                return None
    return {**padding, "outputs": [*cuts.values()]}


def safe_padding(
    model: Model,
    input_sets: Sequence[Tensors],
    buckets: Sequence[Shapes],
    axes: Mapping[str, Sequence[int]],
    fills: Mapping[str, int],
    trials: Trials,
) -> Padding | None:
    """Returns how to pad to these buckets, or None unless that leaves the outputs of every set as they are."""
    padding = {"inputs": [{"name": name, "axes": [*axes[name]], "fill": fills.get(name, 0)} for name in axes]}

    def trial() -> bytes:
        try:
            with trials.session(model, input_sets[0]) as session:
                return json.dumps(_tried(session, model, input_sets, buckets, padding)).encode()
        except BackendFailure as failure:
            if failure.status not in ("error", "unsupported"):
                raise
            return b"null"

    if not model.files or any(input_sets[0][name].dtype == object for name in axes):
        return None
    code = file_sha256(Path(__file__)), plain_engine().version
    hashes = [file.sha256 for file in model.files], [*map(set_sha256, input_sets)]
    key = fingerprint(hashes, model.outputs, buckets, padding, code)
    found: Padding | None = json.loads(cached_file(f"padding-{key}", "padding.json", trial).read_bytes())
    return found
