"""Translates between a model's own way of being called and the pipeline's, which passes tensors by position."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree

from lockstep._base.errors import UsageError
from lockstep._base.text import shape_text
from lockstep_msc._config import Config
from lockstep_proto._tensors import Tensors


class ByPosition(torch.nn.Module):
    def __init__(self, inner: Any, keywords: Sequence[str]) -> None:
        super().__init__()
        self.inner, self._keywords = inner, keywords

    def forward(self, *tensors: Any) -> Any:
        return self.inner(**dict(zip(self._keywords, tensors, strict=True))) if self._keywords else self.inner(*tensors)


class Convention:
    def __init__(self, model: Any, config: Config) -> None:
        self._config, self._names = config, [one.name for one in config.inputs]
        self._signature = inspect.signature(model.forward)
        parameters = self._signature.parameters
        self._own = [name for name, one in parameters.items() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        # The config's names need not be those of `forward`. If they are, their order does not matter.
        is_by_name = {*self._names} <= {*self._own} and self._names != self._own[: len(self._names)]
        self.keywords = self._names if is_by_name else []
        self.original = ByPosition(copy.deepcopy(model).cpu(), self.keywords).eval()
        self.example = tuple(torch.zeros(one.shape, dtype=getattr(torch, one.dtype)) for one in config.inputs)
        try:
            with torch.no_grad():
                self._leaves, self._structure = _pytree.tree_flatten(self.original(*self.example))
        except Exception as error:
            raise UsageError(f"the model does not run on the config's inputs: {error}") from error
        if (count := sum(isinstance(leaf, torch.Tensor) for leaf in self._leaves)) != len(config.outputs):
            raise UsageError(f"outputs has {len(config.outputs)} names, but the model returns {count} tensors")

    def tensors(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """Returns a call's inputs in the config's order. Each may go by the config's name or by `forward`'s."""
        own = self.keywords or (self._own + self._names[len(self._own) :])[: len(self._names)]
        order = self._own if self.keywords else [*own, *self._own[len(own) :]]
        if len(positional) > len(order):
            raise UsageError(f"the model takes {len(self._names)} inputs, and was given {len(positional)}")
        given = dict(zip(order, positional, strict=False))
        given |= {own[self._names.index(k)] if k in self._names and k not in own else k: v for k, v in named.items()}
        for name in given.keys() - own:
            default = self._signature.parameters[name].default if name in self._own else ...
            if isinstance(given[name], torch.Tensor) or given[name] != default:
                raise UsageError(f"{name!r} is none of the config's inputs, {', '.join(self._names)}")
        if missing := [name for name, ours in zip(self._names, own, strict=True) if ours not in given]:
            raise UsageError(f"the input {missing[0]!r} is missing")
        return [torch.as_tensor(given[name]) for name in own]

    def check_shapes(self, tensors: Sequence[Any]) -> None:
        for tensor, one in zip(tensors, self._config.inputs, strict=True):
            if not tensor.ndim or tuple(tensor.shape) != (len(tensors[0]) or 1, *one.shape[1:]):
                found, wanted = shape_text(tuple(tensor.shape)), shape_text(("N", *one.shape[1:]))
                raise UsageError(f"the input {one.name!r} is {found}, but the config says {wanted}")

    def from_loader(self, item: Any) -> list[Any]:
        """Takes a loader's item, which is a dict by name, a tensor, or a sequence of tensors."""
        is_many = isinstance(item, list | tuple)
        tensors = self.tensors((), item) if isinstance(item, Mapping) else self.tensors(item if is_many else [item], {})
        self.check_shapes(tensors)
        return tensors

    def arrays(self, tensors: Sequence[Any]) -> Tensors:
        """Returns inputs by name, as arrays of the config's types."""
        named = zip(self._config.inputs, tensors, strict=True)
        return {one.name: tensor.detach().cpu().numpy().astype(one.dtype) for one, tensor in named}

    def result(self, outputs: Sequence[Any]) -> Any:
        """Returns outputs in the form that the model gives its own."""
        rest = iter(outputs)
        leaves = [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        return _pytree.tree_unflatten(leaves, self._structure)
