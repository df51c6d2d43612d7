"""Defines how an operator's translation sees an ONNX node, and the table of translations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import megengine
import numpy as np
import onnx

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.onnx_models import attributes_of
from lockstep_services.engines.megengine.dtypes import UnsupportedNode, narrow

Tensor = Any


def constant(value: Any, dtype: Any) -> Tensor:
    return megengine.Tensor(narrow(np.asarray(value, dtype=dtype)))


class Scope(Protocol):
    """Gives a node access to the graph that is being translated."""

    opset: int

    def tensor(self, name: str) -> Tensor: ...
    def static(self, name: str) -> Array: ...
    def is_used(self, name: str) -> bool: ...
    def guard(self, node: onnx.NodeProto, magnitude: Tensor) -> None: ...


class Node:
    """Notes what a translation reads, so that an attribute or input that it overlooks is refused."""

    def __init__(self, proto: onnx.NodeProto, scope: Scope) -> None:
        self._proto = proto
        self._scope = scope
        self._attributes = attributes_of(proto)
        self.unread = {f"attribute {name}" for name in self._attributes}
        self.unread |= {f"input {index}" for index, name in enumerate(proto.input) if name}
        self.op_type = proto.op_type
        self.opset = scope.opset
        self.output_count = len(proto.output)

    def has(self, index: int) -> bool:
        return index < len(self._proto.input) and bool(self._proto.input[index])

    def wants(self, index: int) -> bool:
        return index < self.output_count and self._scope.is_used(self._proto.output[index])

    def __getitem__(self, index: int) -> Tensor:
        self.unread.discard(f"input {index}")
        return self._scope.tensor(self._proto.input[index])

    def tensors(self) -> list[Tensor]:
        return [self[index] for index in range(len(self._proto.input))]

    def static(self, index: int, default: Any = None) -> Any:
        """Returns an input that configures the operator, such as a shape or axes, as plain Python values."""
        if not self.has(index):
            return default
        self.unread.discard(f"input {index}")
        return self._scope.static(self._proto.input[index]).tolist()

    def scalar(self, index: int, default: Any = None) -> Any:
        value = self.static(index, default)
        return value[0] if isinstance(value, list) else value

    def attribute(self, name: str, default: Any = None) -> Any:
        self.unread.discard(f"attribute {name}")
        return self._attributes.get(name, default)

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """Returns a value that older opsets give as an attribute and newer ones as an input."""
        return self.attribute(name, self.static(index, default))

    def require(self, name: str, *allowed: Any) -> Any:
        """Returns an attribute, and refuses any value but the `allowed` ones. The first of them is the default."""
        value = self.attribute(name, allowed[0])
        if value not in allowed:
            raise UnsupportedNode(f"{name}={value} is not implemented")
        return value

    def ignore(self, *names: str) -> None:
        """Marks as read the attributes that cannot change the result here."""
        self.unread -= {f"attribute {name}" for name in names}

    def axis(self, rank: int, default: int | None = None) -> int:
        return wrap_axes([self.attribute("axis", default)], rank)[0]

    def guard(self, in_float: Tensor) -> None:
        """Registers an overflow check: an integer result computed again in float32, where it cannot wrap."""
        self._scope.guard(self._proto, in_float)


def wrap_axes(axes: Sequence[int], rank: int) -> list[int]:
    if any(not -rank <= axis < rank for axis in axes):
        raise UnsupportedNode(f"axes {list(axes)} lie outside a tensor of rank {rank}")
    return [axis % rank for axis in axes]


Translate = Callable[[Node], Any]


@dataclass(frozen=True)
class Translation:
    """Says how one ONNX operator is translated."""

    translate: Translate
    # These inputs must be known when the graph is built.
    static: tuple[int, ...]


OPERATORS: dict[str, Translation] = {}


def operator(*op_types: str, static: tuple[int, ...] = ()) -> Callable[[Translate], Translate]:
    """Registers the decorated function as the translation of `op_types`."""

    def register(translate: Translate) -> Translate:
        OPERATORS.update(dict.fromkeys(op_types, Translation(translate, static)))
        return translate

    return register
