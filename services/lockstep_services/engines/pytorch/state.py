"""Finds out whether a module's results depend on its earlier calls."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from lockstep_services.engines.pytorch.native import Model, named_outputs

_MOST_NAMES = 3


def _marks(module: Any) -> dict[str, object]:
    """Returns, for each attribute, something that changes when the attribute does."""
    marks: dict[str, object] = {}
    for path, part in module.named_modules():
        for name, value in {**vars(part), **dict(part.named_buffers(recurse=False))}.items():
            key = f"{path}.{name}".removeprefix(".")
            if isinstance(value, torch.Tensor):
                marks[key] = float(value.double().nan_to_num().sum())
            elif isinstance(value, int | float | list):
                marks[key] = len(value) if isinstance(value, list) else value
    return marks


def _outputs(model: Model, tensors: Sequence[Any]) -> list[Any]:
    # With one seed, random numbers are not taken for state.
    torch.manual_seed(0)
    return [one.clone() for one in named_outputs(model(*(tensor.clone() for tensor in tensors))).values()]


def kept_state(model: Model, example: Sequence[Any]) -> str:
    """Names what changes between two calls, if their results differ. It leaves the module in that state."""
    tensors = [torch.rand_like(one) if one.is_floating_point() else one for one in example]
    with contextlib.suppress(Exception):  # The model need not accept such values.
        first, before = _outputs(model, tensors), _marks(model.inner)
        second, after = _outputs(model, tensors), _marks(model.inner)
        pairs = zip(first, second, strict=True)
        if not all(x.shape == y.shape and torch.allclose(x, y, 1e-5, 0, equal_nan=True) for x, y in pairs):
            return ", ".join([name for name in after if after[name] != before.get(name)][:_MOST_NAMES])
    return ""
