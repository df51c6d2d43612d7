"""Translates branches and loops, and the sequences that they pass on. A sequence is a list of tensors."""

import itertools
from typing import Any

import torch

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engines.pytorch.node import Node, Tensor, operator


@operator("If")
def _if(node: Node) -> tuple[Any, ...]:
    node.ignore("then_branch", "else_branch")
    return tuple(node.subgraph("then_branch" if node.scalar(0) else "else_branch")([]))


@operator("Loop")
def _loop(node: Node) -> tuple[Any, ...]:
    body, carried = node.subgraph("body"), [node[index] for index in range(2, len(node.inputs))]
    goes_on, scanned = node[1] if node.has(1) else torch.tensor(True), []
    for iteration in range(node.scalar(0)) if node.has(0) else itertools.count():
        if node.has(1) and not goes_on:
            break
        goes_on, *results = body([torch.tensor(iteration), goes_on, *carried])
        scanned.append(results[len(carried) :])
        carried = results[: len(carried)]
    if not scanned and node.output_count > len(carried):
        raise UnsupportedNode("it scans no iteration, so the shape of its result is unknown")
    return (*carried, *(torch.stack(parts) for parts in zip(*scanned, strict=True)))


@operator("SequenceEmpty", "SequenceConstruct")
def _sequence(node: Node) -> list[Tensor]:
    node.ignore("dtype")
    return node.tensors()


@operator("SequenceInsert")
def _insert(node: Node) -> list[Tensor]:
    sequence = list(node[0])
    sequence.insert(node.scalar(2, len(sequence)), node[1])
    return sequence


@operator("SequenceErase")
def _erase(node: Node) -> list[Tensor]:
    sequence = list(node[0])
    del sequence[node.scalar(1, -1)]
    return sequence


@operator("SequenceAt")
def _at(node: Node) -> Tensor:
    return node[0][node.scalar(1)]


@operator("SequenceLength")
def _length(node: Node) -> Tensor:
    return torch.tensor(len(node[0]))


@operator("ConcatFromSequence")
def _join(node: Node) -> Tensor:
    return (torch.stack if node.attribute("new_axis", 0) else torch.cat)(node[0], node.attribute("axis"))


@operator("SplitToSequence")
def _split(node: Node) -> list[Tensor]:
    x, keeps_axis = node[0], node.attribute("keepdims", 1)
    axis = node.axis(x.ndim, 0)
    return list(x.split(node.static(1, 1), axis) if keeps_axis or node.has(1) else x.unbind(axis))
