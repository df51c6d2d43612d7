"""Fills in one node from its schema. A rule adds what the schema says only in prose, such as how shapes relate."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from lockstep._fuzz.builder import Builder
from lockstep._fuzz.defined import TAKES_NAN
from lockstep._fuzz.schemas import schema_of
from lockstep._fuzz.values import PLAIN, TAME, draw_values
from lockstep_proto._tensors import Array

_KINDS = onnx.defs.OpSchema.AttrType
# An integer attribute whose default is 0 or 1 is taken for a flag, unless it has such a name.
_NO_FLAG = re.compile(
    "axis|group|dims?$|size|heads|height|width|type|precision|dilation|training|spatial|saturate|forget"
)


class Draft:
    """A value that is given for a name stands, whatever the rule draws for it."""

    def __init__(
        self, graph: Builder, op_type: str, operands: Sequence[str], given: Mapping[str, Any], *, is_plain: bool
    ) -> None:
        self.graph, self.op_type, self.schema = graph, op_type, schema_of(op_type, graph.opset)
        self.pick, self.chance, self.integer, self.random = graph.pick, graph.chance, graph.integer, graph.random
        self.outputs, self.most_outputs = int(self.schema.least_outputs), len(self.schema.outputs)
        # A later attempt keeps its values tame, in case the earlier ones left the operator's domain.
        self.is_retry = False
        self._is_plain, self._given = is_plain, given
        self._inputs = dict(enumerate(operands))
        self._attributes = {name: value for name, value in given.items() if name in self.schema.attributes}
        self._dtypes: dict[str, str] = {}
        for index, name in ((index, name) for index, name in self._inputs.items() if name):
            self._dtypes[self.schema.input(index).type_name] = graph.values[name].dtype.name

    @property
    def x(self) -> Array:
        return self.graph.values[self._inputs[0]]

    @property
    def shape(self) -> list[int]:
        return [*self.x.shape]

    @property
    def rank(self) -> int:
        return self.x.ndim

    def sometimes(self, share: float = 0.5) -> bool:
        """Says whether to depart from a default."""
        return self.chance(share) and not self._is_plain

    def axis(self, rank: int | None = None) -> int:
        rank = self.rank if rank is None else rank
        return int(self.signed(self.integer(0, rank - 1), rank))

    def signed(self, index: Any, size: Any) -> Any:
        """Counts from the end at times, where the opset allows that."""
        return index - size if self.graph.opset >= 11 and self.chance(0.4) else index

    def axes(self, rank: int | None = None) -> list[int]:
        rank = self.rank if rank is None else rank
        return [self.signed(int(axis), rank) for axis in self.random.permutation(rank)[: self.integer(1, rank)]]

    def _index(self, name: str | int) -> int | None:
        names = [formal.name.lower() for formal in self.schema.inputs]
        return name if isinstance(name, int) else names.index(name.lower()) if name.lower() in names else None

    def has(self, name: str) -> bool:
        return name in self.schema.attributes or self._index(name) is not None

    def given(self, name: str, default: Any = None) -> Any:
        return self._given.get(name, default)

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self.schema.attributes:
            return default
        value = self._attributes.get(name, self.schema.attributes[name].default)
        return default if value is None else value

    def dtype(self, name: str | int) -> str:
        formal = self.schema.input(self._index(name) or 0)
        return self._dtypes.setdefault(formal.type_name, self.graph.dtype(formal.dtypes))

    def bind(self, name: str | int, dtype: str) -> None:
        """Chooses the type of an input, and so of all that share its type."""
        if (index := self._index(name)) is not None:
            self._dtypes.setdefault(self.schema.input(index).type_name, dtype)

    def set(self, name: str, value: Any, fed_share: float = 0) -> Any:
        """Sets an attribute or a small operand, whichever the opset has, and returns the value that stands."""
        value = self._given.get(name, value)
        if name in self.schema.attributes:
            self._attributes[name] = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        elif (index := self._index(name)) is not None and not self._inputs.get(index):
            is_fed = self.chance(fed_share) or (self.graph.awkward_chance(0.05) and not self._is_plain)
            self._inputs[index] = self.graph.leaf(np.asarray(value).astype(self.dtype(index)), is_constant=not is_fed)
        return value

    def maybe(self, name: str, value: Any, default: Any = None, share: float = 0.5) -> Any:
        is_wanted = name in self._given or (self.sometimes(share) and name not in self.graph.focus.avoided)
        return self.set(name, value) if self.has(name) and is_wanted else default

    def tensor_attribute(self, name: str, array: Array) -> None:
        self._attributes.setdefault(name, array)

    def operand(self, name: str | int, shape: Sequence[int], kind: str = "", *, is_weight: bool = False) -> None:
        """Gives an input a tensor of this shape: one that the graph has, a constant or a new input."""
        graph, index = self.graph, self._index(name)
        if index is None or self._inputs.get(index):
            return
        dtype, tensors = self.dtype(index), (*graph.made(), *filter(None, self._inputs.values()))
        alike = [one for one in tensors if graph.values[one].dtype == dtype and graph.values[one].shape == tuple(shape)]
        if alike and not (kind or is_weight or self.is_retry) and self.chance(0.5):
            self._inputs[index] = self.pick(*alike)
            return
        if self.is_retry or (is_weight and self.chance(0.6)):
            kind = kind or (self.pick(*TAME) if self.is_retry else PLAIN)
        # An operator whose operands are all constant is folded by code of its own.
        is_constant = graph.is_constant(self._inputs.get(0, "")) or self.chance(
            0.9 if is_weight else 0.5 if index else 0.1
        )
        kind = kind or graph.kind(may_be_nan=self.op_type in TAKES_NAN)
        values = draw_values(self.random, shape, dtype, kind)
        if is_weight and kind == PLAIN and values.ndim > 1 and values.size and values.dtype.kind == "f":
            # As in a trained model, a product's results are then about as large as its inputs.
            values /= 2 ** round(np.log2(max(values[0].size, shape[-2])) / 2)
        self._inputs[index] = graph.leaf(values, is_constant=is_constant)

    def broadcast(self, shape: Sequence[int], *, may_grow: bool = True) -> list[int]:
        """Returns a shape that broadcasts with this one."""
        if self.chance(0.35):
            return [*shape]
        sizes = [self.pick(size, 1) if size != 1 or not may_grow else self.pick(1, 1, 3) for size in shape]
        return [2, *sizes] if may_grow and self.chance(0.08) else sizes[self.integer(0, len(sizes)) :]

    def draw_attributes(self) -> None:
        """Draws the axis, the flags and the floats, whose meaning the schema makes plain enough."""
        for name, declared in self.schema.attributes.items():
            default = self.schema.attributes[name].default
            is_wanted = self.sometimes(0.7 if name == "axis" else 0.4) and name not in self.graph.focus.avoided
            if name in self._attributes or not (declared.is_required or is_wanted):
                continue
            if name == "axis" and self._inputs:
                self._attributes[name] = self.axis()
            elif declared.kind == _KINDS.INT and default in (0, 1) and not _NO_FLAG.search(name):
                self._attributes[name] = 1 - default
            elif declared.kind == _KINDS.FLOAT and default is not None and abs(default) < 100:
                factor = self.pick(100, 1000) if 0 < abs(default) < 1e-3 else self.pick(0.25, 0.5, 1.5, 2)
                self._attributes[name] = float(np.float32(factor * (default or self.pick(-1, 1))))

    def finish(self) -> Sequence[str]:
        """Adds the node to the graph, and returns its outputs. Raises Invalid."""
        for index, formal in enumerate(self.schema.inputs):
            if formal.name in self._given:
                self.set(formal.name, None)
            elif not formal.is_optional:
                self.operand(index, self.broadcast(self.shape))
        inputs = [self._inputs.get(index, "") for index in range(max(self._inputs, default=-1) + 1)]
        if not self.schema.outputs[-1].is_variadic and self.graph.awkward_chance(0.4):
            self.outputs = max(self.outputs, self.integer(1, self.most_outputs))
        return self.graph.add(self.op_type, inputs, self._attributes, max(self.outputs, 1))


@dataclass(frozen=True)
class Rule:
    fill: Callable[[Draft], object] = lambda _: None
    # These are the ranks of a first input. Without any, the rule sets that input itself.
    ranks: Sequence[int] = (0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 4, 5)
    # The first input is [batch, channels, *image], so its last axes should have room for a window.
    is_image: bool = False


RULES: dict[str, Rule] = {}


def rule(op_types: str, *ranks: int, is_image: bool = False, has_operand: bool = True) -> Callable[..., Any]:
    def register(fill: Callable[[Draft], object]) -> Callable[[Draft], object]:
        made = Rule(fill, (ranks or Rule.ranks) if has_operand else (), is_image)
        RULES.update(dict.fromkeys(op_types.split(), made))
        return fill

    return register
