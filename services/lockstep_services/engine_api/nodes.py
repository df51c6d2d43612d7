"""Defines how an importer's translations see an ONNX node. The importers for MegEngine and PyTorch share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import onnx

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engine_api.onnx_models import attributes_of

Tensor = Any
_Translate = TypeVar("_Translate", bound=Callable[[Any], Any])


class Scope(Protocol):
    """Gives a node access to the graph that is being translated."""

    opset: int

    def tensor(self, name: str) -> Tensor: ...
    def static(self, name: str) -> Any: ...
    def is_used(self, name: str) -> bool: ...


class Node:
    """Notes what a translation reads, so that an attribute or input that it overlooks is refused."""

    def __init__(self, proto: onnx.NodeProto, scope: Scope) -> None:
        self.proto, self.inputs, self.outputs = proto, list(proto.input), list(proto.output)
        self._scope = scope
        self._attributes = attributes_of(proto)
        self.unread = {f"attribute {name}" for name in self._attributes}
        self.unread |= {f"input {index}" for index, name in enumerate(proto.input) if name}
        self.op_type = proto.op_type
        self.opset = scope.opset
        self.output_count = len(proto.output)

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and bool(self.inputs[index])

    def wants(self, index: int) -> bool:
        return index < self.output_count and self._scope.is_used(self.outputs[index])

    def __getitem__(self, index: int) -> Tensor:
        self.unread.discard(f"input {index}")
        return self._scope.tensor(self.inputs[index])

    def tensors(self) -> list[Tensor]:
        return [self[index] for index in range(len(self.inputs))]

    def static(self, index: int, default: Any = None) -> Any:
        """Returns an input that configures the operator, such as a shape or axes, as plain Python values."""
        if not self.has(index):
            return default
        self.unread.discard(f"input {index}")
        return self._scope.static(self.inputs[index]).tolist()

    def scalar(self, index: int, default: Any = None) -> Any:
        value = self.static(index, default)
        # A tensor of one element may have any rank.
        while isinstance(value, list):
            if len(value) != 1:
                raise UnsupportedNode(f"input {index} must hold one value")
            [value] = value
        return value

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

    def results(self, made: Any) -> dict[str, Tensor]:
        """Names what a translation made, which is a tuple if it is several outputs, and refuses what it overlooked."""
        if self.unread:
            raise UnsupportedNode(f"{min(self.unread)} is not implemented")
        made = made if isinstance(made, tuple) else (made,)
        wanted = [index for index in range(self.output_count) if self.wants(index)]
        if wanted and wanted[-1] >= len(made):
            raise UnsupportedNode(f"output {wanted[-1]} is not implemented")
        return {self.outputs[index]: made[index] for index in wanted}


def wrap_axes(axes: Sequence[int], rank: int) -> list[int]:
    if any(not -rank <= axis < rank for axis in axes):
        raise UnsupportedNode(f"axes {list(axes)} lie outside a tensor of rank {rank}")
    return [axis % rank for axis in axes]


@dataclass(frozen=True)
class Translation:
    """Says how one ONNX operator is translated."""

    translate: Callable[[Any], Any]
    # For an engine with static graphs, these inputs must be known when the graph is built.
    static: tuple[int, ...]


class OperatorTable(dict[str, Translation]):
    """Holds one engine's translations by operator type."""

    def register(self, *op_types: str, static: tuple[int, ...] = ()) -> Callable[[_Translate], _Translate]:
        """Registers the decorated function as the translation of `op_types`."""

        def add(translate: _Translate) -> _Translate:
            self.update(dict.fromkeys(op_types, Translation(translate, static)))
            return translate

        return add
