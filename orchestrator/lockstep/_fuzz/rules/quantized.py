"""Rules for operators on quantized tensors."""

from collections.abc import Sequence

import numpy as np

from lockstep._fuzz.draft import Draft, rule
from lockstep._fuzz.rules.windows import IMAGES, filters


def _codes(node: Draft, name: str | int, shape: Sequence[int]) -> object:
    limits = np.iinfo(node.dtype(name))
    return node.random.integers(max(limits.min, -128), min(limits.max, 255) + 1, shape) * (limits.bits < 32)


def _parameters(node: Draft, tensor: str, shape: Sequence[int] = (), scale: float = 1) -> None:
    """Sets the scale and the zero point of a tensor."""
    node.bind(f"{tensor}_scale", "float16" if node.x.dtype == np.float16 else "float32")
    node.set(f"{tensor}_scale", scale * node.pick(np.full(shape, 2.0**-5), node.random.uniform(0.01, 0.1, shape)))
    if node.has(zero := f"{tensor}_zero_point") and (node.op_type.startswith("QLinear") or node.chance(0.85)):
        node.bind(zero, node.pick("uint8", "int8"))
        node.set(zero, node.pick(np.zeros(shape), _codes(node, zero, shape)))


@rule("DequantizeLinear QuantizeLinear", 1, 2, 2, 3, 4, 4)
def _linear(node: Draft) -> None:
    shape: list[int] = []
    if node.has("axis") and node.rank > 1 and node.sometimes(0.4):
        shape = [node.shape[node.get("axis")]]
        if block := node.maybe("block_size", node.pick(2, 4), share=0.3):
            shape = node.shape
            shape[node.get("axis")] = -(-shape[node.get("axis")] // block)
    _parameters(node, "y" if node.op_type == "QuantizeLinear" else "x", shape)


@rule("MatMulInteger QLinearMatMul", 2, 2, 3)
def _matmul(node: Draft) -> None:
    node.operand("b", [node.shape[-1], node.graph.width()], "wide", is_weight=True)
    for tensor, scale in (("a", 1), ("b", 1), ("y", 16)):
        if node.has(f"{tensor}_zero_point"):
            _parameters(node, tensor, scale=scale)


@rule("ConvInteger QLinearConv", *IMAGES, is_image=True)
def _convolution(node: Draft) -> None:
    node.operand("w", shape := filters(node), "wide", is_weight=True)
    for tensor, scale in (("x", 1), ("w", 1), ("y", 16)):
        if node.has(f"{tensor}_zero_point"):
            _parameters(node, tensor, scale=scale)
    node.maybe("B", node.random.integers(-500, 500, shape[0]))
