"""Moves and makes elements by sizes that are known only as the model runs. This file goes into exports as it is.

A recording holds each of these functions as one call, so no size is written into it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch


def _one_call(function: Callable[..., Any]) -> Any:
    def dispatcher(*arguments: Any) -> tuple[Any, ...]:
        return arguments

    return torch.overrides.wrap_torch_function(dispatcher)(function)


@_one_call
def shape(x: Any, start: int, end: int | None) -> Any:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device=x.device)


@_one_call
def reshape(x: Any, sizes: Any, copies_zeros: bool) -> Any:
    return x.reshape([x.shape[axis] if copies_zeros and not size else size for axis, size in enumerate(sizes.tolist())])


@_one_call
def flatten(x: Any, axis: int) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@_one_call
def expand(x: Any, sizes: Any) -> Any:
    wanted = sizes.tolist()
    own = [*[1] * (len(wanted) - x.ndim), *x.shape]
    wanted = [*[1] * (x.ndim - len(wanted)), *wanted]
    return x.expand([have if want == 1 else want for have, want in zip(own, wanted, strict=True)])


@_one_call
def tile(x: Any, repeats: Any) -> Any:
    return x.repeat(repeats.tolist())


@_one_call
def arange(start: Any, limit: Any, step: Any) -> Any:
    first, stride = start.item(), step.item()
    if start.is_floating_point():
        steps = torch.arange(
            max(math.ceil((limit.item() - first) / stride), 0), dtype=torch.float64, device=start.device
        )
        return (first + steps * stride).to(start.dtype)
    count = len(range(first, limit.item(), stride))
    return torch.arange(first, first + count * stride, stride, dtype=start.dtype, device=start.device)


@_one_call
def strided(x: Any, starts: Any, ends: Any, axes: list[int], steps: list[int]) -> Any:
    for axis, start, end, step in zip(axes, starts.tolist(), ends.tolist(), steps, strict=True):
        # ONNX clamps a start before the first element to it, whichever way the slice runs.
        picked = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        rising = picked if step > 0 else picked[::-1]
        part = slice(rising[0], rising[-1] + 1, min(rising.step, x.shape[axis])) if picked else slice(0, 0)
        x = x[(*[slice(None)] * axis, part)]
        x = x if step > 0 else x.flip(axis)
    return x


@_one_call
def take(x: Any, axis: int, indices: Any) -> Any:
    flat = indices.long().reshape(-1)
    picked = x.index_select(axis, torch.where(flat < 0, flat + x.shape[axis], flat))
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
