"""Describes which graphs are to be generated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep._fuzz.schemas import LATEST_OPSET

_DTYPES = {"float32": 60, "int64": 8, "int32": 6, "float16": 6, "float64": 3, "uint8": 3, "int8": 2, "bool": 3}
_RARE_DTYPES = dict.fromkeys(("int16", "uint16", "uint32", "uint64"), 0.4)
# Exporters write these most, and engines lag behind the latest.
_OPSETS = (*range(9, LATEST_OPSET + 1), *range(11, 24), *[11, 13, 13, 14, 17, 17, 18, 18, 19, 20, 21, 21])


@dataclass(frozen=True)
class Hint:
    """Describes one node of a user's model."""

    op_type: str
    # These are its attributes and its small constant operands, by the schema's names.
    parameters: Mapping[str, Any]
    # These two are of its first input, where they are known.
    rank: int | None
    dtype: str | None
    # These are the positions of the nodes that read its result.
    readers: Sequence[int]


@dataclass(frozen=True)
class Focus:
    # If any are named, a graph has only these, and patterns of them.
    operators: frozenset[str] = frozenset()
    # These attributes and optional inputs keep their defaults.
    avoided: frozenset[str] = frozenset()
    # If there are any, a graph is a walk along them.
    hints: Sequence[Hint] = ()
    # The model that the hints come from has these operators too, which cannot be generated.
    left_out: Sequence[str] = ()
    opsets: Sequence[int] = _OPSETS
    # These weigh how often each type is taken.
    dtypes: Mapping[str, float] = field(default_factory=lambda: _DTYPES | _RARE_DTYPES)
    sizes: Sequence[int] = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9)
    # One graph in four has these in its channels and its products, which fill vectors or just fail to.
    large_sizes: Sequence[int] = (3, 8, 12, 16, 16, 17, 24, 31, 32, 33, 48, 64, 65)
    large_share: float = 0.25
    most_steps: int = 5
    pattern_share: float = 0.3
    # Without this, values are normal, no tensor is empty, no optional output is asked for, and axes are constant.
    is_awkward: bool = True

    @property
    def asked_for(self) -> frozenset[str]:
        """Returns the operators that were named, or that the model has."""
        return self.operators | {hint.op_type for hint in self.hints}
