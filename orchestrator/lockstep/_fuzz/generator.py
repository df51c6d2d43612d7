"""Draws whole graphs. A seed and a number always give the same graph, with the same releases of ONNX and NumPy."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np

from lockstep._fuzz.builder import Builder
from lockstep._fuzz.draft import RULES, Rule
from lockstep._fuzz.evaluation import Invalid
from lockstep._fuzz.focus import Focus, Hint
from lockstep._fuzz.nodes import add_node, new_operand
from lockstep._fuzz.patterns import add_pattern
from lockstep._fuzz.sample import Sample
from lockstep._fuzz.schemas import LATEST_OPSET, operators, schema_of

_ATTEMPTS = 200
_MOST_NODES_BEFORE_A_STEP = 10


class NoGraph(Exception):
    """Says that the focus allows no valid graph."""


def _pick_operator(random: np.random.Generator, names: Sequence[str]) -> str:
    """Favours the operators that have many attributes and inputs, and so many ways to go wrong."""
    weights = np.array([*map(_weight, names)])
    return names[random.choice(len(names), p=weights / weights.sum())]


@functools.cache
def _weight(op_type: str) -> float:
    schema = schema_of(op_type, LATEST_OPSET)
    return 1 + min(len(schema.attributes) + len(schema.inputs) + (op_type in RULES) - 1, 10) / 2


def _allowed(focus: Focus, opset: int) -> list[str]:
    return [name for name in operators(opset) if not focus.operators or name in focus.operators]


def _started(random: np.random.Generator, focus: Focus) -> Builder:
    """Starts with one node. Each version of its schema is as likely, however few opsets have it."""
    opset = focus.opsets[int(random.integers(len(focus.opsets)))]
    if focus.hints or random.random() < focus.pattern_share or not (names := _allowed(focus, opset)):
        return Builder(random, opset, focus)
    op_type = _pick_operator(random, names)
    having = [one for one in focus.opsets if op_type in operators(one)]
    versions = sorted({schema_of(op_type, one).since for one in having})
    version = versions[random.integers(len(versions))] if random.random() < 0.5 else None
    having = [one for one in having if schema_of(op_type, one).since == version] or [opset]
    graph = Builder(random, having[random.integers(len(having))], focus)
    with contextlib.suppress(Invalid):
        add_node(graph, op_type)
    return graph


def _add_step(graph: Builder) -> None:
    if graph.chance(graph.focus.pattern_share if graph.nodes else 1):
        add_pattern(graph)
    elif names := _allowed(graph.focus, graph.opset):
        add_node(graph, _pick_operator(graph.random, names))


def _add_like(graph: Builder, hint: Hint, operands: list[str]) -> list[str]:
    """Tries the node as the model has it, then with other parameters, and then on another tensor."""
    fresh = []
    if RULES.get(hint.op_type, Rule()).ranks:
        fresh = [new_operand(graph, hint.op_type, rank=hint.rank, dtype=hint.dtype or "")]
    # Only an operand of the same rank gives the model's axes their meaning.
    parameters = hint.parameters if graph.chance(0.8) else {}
    flags = {name: value for name, value in parameters.items() if np.isscalar(value) and "group" not in name}
    for first, given in ((operands, parameters), (operands, flags), (fresh, parameters), (fresh, flags), ([], {})):
        with contextlib.suppress(Invalid):
            return [*add_node(graph, hint.op_type, first or fresh, given, is_plain=bool(parameters))[:1]]
    return []


def _walk(graph: Builder) -> None:
    hints = graph.focus.hints
    # A rare operator is worth as much as one that the model has a hundred times.
    op_type = graph.pick(*sorted({hint.op_type for hint in hints}))
    hint, operands = graph.pick(*(one for one in hints if one.op_type == op_type)), list[str]()
    for _ in range(graph.integer(1, 2 * graph.focus.most_steps)):
        operands = _add_like(graph, hint, operands)
        if not hint.readers:
            return
        hint = hints[graph.pick(*hint.readers)]


def generate(seed: int, number: int, focus: Focus) -> Sample:
    random = np.random.default_rng([seed, number])
    for _ in range(_ATTEMPTS):
        graph = _started(random, focus)
        if focus.hints:
            _walk(graph)
        for _ in range(0 if focus.hints else graph.integer(1, focus.most_steps) - len(graph.nodes)):
            with contextlib.suppress(Invalid):
                if len(graph.nodes) < _MOST_NODES_BEFORE_A_STEP:
                    _add_step(graph)
        if graph.nodes:
            return graph.sample()
    raise NoGraph
