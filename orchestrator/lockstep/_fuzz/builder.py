"""Collects the nodes and the tensors of one graph while it is being drawn."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from lockstep._fuzz.evaluation import Invalid, evaluate_node
from lockstep._fuzz.focus import Focus
from lockstep._fuzz.sample import Node, Sample, unread
from lockstep._fuzz.values import AWKWARD, NOT_FINITE, PLAIN, TAME, draw_values
from lockstep_proto._tensors import Array

_Choice = TypeVar("_Choice")
_MOST_INPUT_ELEMENTS = 1 << 14


class Builder:
    def __init__(self, random: np.random.Generator, opset: int, focus: Focus) -> None:
        self.random, self.opset, self.focus = random, opset, focus
        self.nodes: list[Node] = []
        self.values: dict[str, Array] = {}
        self._constants: set[str] = set()
        self.is_large = self.chance(focus.large_share)

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def awkward_chance(self, share: float) -> bool:
        return self.chance(share) and self.focus.is_awkward

    def pick(self, *choices: _Choice) -> _Choice:
        return choices[self.random.integers(len(choices))]

    def integer(self, low: int, high: int) -> int:
        """Includes both ends."""
        return int(self.random.integers(low, max(high, low) + 1))

    def size(self) -> int:
        return self.pick(*self.focus.sizes)

    def width(self) -> int:
        """Returns a number of channels or features."""
        return self.pick(*self.focus.large_sizes) if self.is_large else self.size()

    def shape(self, rank: int) -> list[int]:
        sizes = [self.size() for _ in range(rank)]
        if rank > 2:
            sizes[0] = self.pick(1, 1, 2, 3)
        if rank:
            sizes[self.pick(-1, min(1, rank - 1))] = self.width()
        while np.prod(sizes) > _MOST_INPUT_ELEMENTS // (1 if self.is_large else 16):
            sizes[int(np.argmax(sizes))] //= 2
        return sizes

    def dtype(self, allowed: Sequence[str]) -> str:
        weights = np.array([self.focus.dtypes.get(name, 1e-9) for name in allowed])
        return allowed[self.random.choice(len(allowed), p=weights / weights.sum())]

    def kind(self, *, may_be_nan: bool = False) -> str:
        """Returns a kind of values."""
        if may_be_nan and self.awkward_chance(0.1):
            return NOT_FINITE
        return self.pick(*AWKWARD, *AWKWARD, *TAME) if self.awkward_chance(0.5) else PLAIN

    def leaf(self, array: Array, *, is_constant: bool) -> str:
        name = f"{'c' if is_constant else 'x'}{len(self.values)}"
        self.values[name] = array
        if is_constant:
            self._constants.add(name)
        return name

    def tensor(self, shape: Sequence[int], dtype: str, kind: str, *, is_constant: bool = False) -> str:
        return self.leaf(draw_values(self.random, shape, dtype, kind), is_constant=is_constant)

    def made(self) -> list[str]:
        return [name for node in self.nodes for name in node.outputs]

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def add(self, op_type: str, inputs: Sequence[str], attributes: dict[str, object], outputs: int) -> Sequence[str]:
        """Returns the names of the node's outputs, or raises Invalid."""
        names = tuple(f"t{len(self.values) + number}" for number in range(outputs))
        node = Node(op_type, tuple(inputs), names, attributes)
        results = evaluate_node(node, self.opset, self.values)
        if not self.focus.is_awkward and not all(one.size for one in results.values()):
            raise Invalid("it is empty")
        self.values |= results
        self.nodes.append(node)
        return names

    def sample(self) -> Sample:
        # Fusions must allow for a tensor between their nodes that is wanted too.
        outputs = [name for name in self.made() if name in unread(self.nodes) or self.chance(0.08)]
        whole = Sample(self.opset, tuple(self.nodes), self.values, frozenset(self._constants), tuple(outputs))
        values = {name: self.values[name] for name in (*whole.leaves, *self.made())}
        return Sample(self.opset, whole.nodes, values, whole.constants & values.keys(), whole.outputs)
