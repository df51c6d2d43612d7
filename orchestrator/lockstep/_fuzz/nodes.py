"""Adds a valid node of a given type to a graph."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lockstep._fuzz import rules  # noqa: F401
from lockstep._fuzz.builder import Builder
from lockstep._fuzz.defined import TAKES_NAN
from lockstep._fuzz.draft import RULES, Draft, Rule
from lockstep._fuzz.evaluation import Invalid
from lockstep._fuzz.schemas import operators, schema_of
from lockstep._fuzz.values import TAME

_ATTEMPTS = 6


@contextlib.contextmanager
def unfit_as_invalid() -> Iterator[None]:
    """Rules and patterns do not test whether an operand suits them, and just fail on one that does not."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (IndexError, ValueError, ZeroDivisionError) as error:
        raise Invalid(str(error)) from error


def image_shape(graph: Builder, rank: int) -> list[int]:
    longest = {3: 40, 4: 20 if graph.is_large else 9}.get(rank, 5)
    return [graph.pick(1, 1, 2), graph.width(), *(graph.integer(1, longest) for _ in range(rank - 2))]


def new_operand(
    graph: Builder, op_type: str, *, is_tame: bool = False, rank: int | None = None, dtype: str = ""
) -> str:
    """Returns a new tensor that suits the operator as its first input."""
    rule = RULES.get(op_type, Rule())
    rank = graph.pick(*rule.ranks) if rank is None else rank
    shape = image_shape(graph, rank) if rule.is_image and rank > 1 else graph.shape(rank)
    if op_type == "Squeeze":
        shape = [graph.pick(size, 1) for size in shape]
    if shape and not is_tame and graph.awkward_chance(0.03):
        shape[graph.pick(0, graph.integer(0, rank - 1))] = 0
    dtype = dtype or graph.dtype(schema_of(op_type, graph.opset).inputs[0].dtypes)
    kind = graph.pick(*TAME) if is_tame else graph.kind(may_be_nan=op_type in TAKES_NAN)
    return graph.tensor(shape, dtype, kind, is_constant=graph.awkward_chance(0.15))


def _made_operand(graph: Builder, op_type: str) -> str | None:
    ranks, dtypes = RULES.get(op_type, Rule()).ranks, schema_of(op_type, graph.opset).inputs[0].dtypes
    fitting = [x for x in graph.made() if graph.values[x].ndim in ranks and graph.values[x].dtype.name in dtypes]
    return (fitting[-1] if graph.chance(0.7) else graph.pick(*fitting)) if fitting else None


def _attempt(
    graph: Builder, op_type: str, operands: Sequence[str], given: Mapping[str, Any], *, is_plain: bool, is_retry: bool
) -> Sequence[str]:
    draft = Draft(graph, op_type, operands, given, is_plain=is_plain)
    draft.is_retry = is_retry
    with unfit_as_invalid():
        draft.draw_attributes()
        RULES.get(op_type, Rule()).fill(draft)
        return draft.finish()


def add_node(
    graph: Builder, op_type: str, operands: Sequence[str] = (), given: Mapping[str, Any] = {}, *, is_plain: bool = False
) -> Sequence[str]:
    """Returns the node's outputs, or raises Invalid. Without operands, it reads the graph's tensors if it can."""
    if op_type not in operators(graph.opset) or (graph.focus.operators and op_type not in graph.focus.operators):
        raise Invalid(f"there is no {op_type} here")
    failure = Invalid()
    for attempt in range(_ATTEMPTS):
        is_retry, first = attempt >= _ATTEMPTS // 2, operands
        if not operands and RULES.get(op_type, Rule()).ranks:
            made = _made_operand(graph, op_type) if attempt < 2 and graph.chance(0.9) else None
            first = [made or new_operand(graph, op_type, is_tame=is_retry)]
        try:
            return _attempt(graph, op_type, first, given, is_plain=is_plain, is_retry=is_retry)
        except Invalid as error:
            failure = error
    raise failure
