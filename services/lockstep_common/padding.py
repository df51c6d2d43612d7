"""Fits a request into a build of larger shapes. This file goes into exports as it is, so it imports only NumPy.

`padding` has the fields of the protocol's message Padding.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Shapes = Mapping[str, Sequence[int]]
Padding = Mapping[str, Sequence[Mapping[str, Any]]]


def shapes_of(inputs: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in inputs.items()}


def free_axes(requests: Sequence[Shapes]) -> dict[str, list[int]]:
    """Returns the axes in which these requests differ, for each input that has any."""
    found = {}
    for name in requests[0] if requests else ():
        sizes = zip(*(request[name] for request in requests), strict=False)
        if axes := [axis for axis, some in enumerate(sizes) if len(set(some)) > 1]:
            found[name] = axes
    return found


def differs_only_in(axes: Mapping[str, Sequence[int]], shapes: Shapes, other: Shapes) -> bool:
    if any(len(shapes[name]) != len(other[name]) for name in other):
        return False
    return all({*found} <= {*axes.get(name, ())} for name, found in free_axes([other, shapes]).items())


def fits(shapes: Shapes, bucket: Shapes, padding: Padding) -> bool:
    axes = {one["name"]: one["axes"] for one in padding.get("inputs", ())}
    if not differs_only_in(axes, shapes, bucket):
        return False
    return all(shapes[name][axis] <= bucket[name][axis] for name in axes for axis in axes[name])


def padded(inputs: Mapping[str, Any], bucket: Shapes, padding: Padding) -> dict[str, Any]:
    result = dict(inputs)
    for one in padding.get("inputs", ()):
        array = inputs[one["name"]]
        whole = result[one["name"]] = np.full(bucket[one["name"]], one["fill"], array.dtype)
        whole[tuple(map(slice, array.shape))] = array
    return result


def unpadded(outputs: Mapping[str, Any], shapes: Shapes, padding: Padding) -> dict[str, Any]:
    """Cuts the outputs back for a request of these shapes."""
    result = dict(outputs)
    for one in padding.get("outputs", ()):
        size = shapes[one["input"]][one["input_axis"]]
        result[one["name"]] = result[one["name"]][(*[slice(None)] * one["axis"], slice(size))]
    return result
