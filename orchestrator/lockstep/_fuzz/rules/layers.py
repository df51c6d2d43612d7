"""Rules for products, norms, attention and recurrent layers."""

import numpy as np

from lockstep._fuzz.draft import Draft, rule
from lockstep._fuzz.rules.elementwise import ANY_AXIS
from lockstep._fuzz.rules.shapes import divisor


@rule("MatMul", 1, 2, 2, 2, 3, 3, 4)
def _matmul(node: Draft) -> None:
    batch = node.broadcast(node.shape[:-2]) if node.sometimes(0.4) else []
    shape = node.shape[-1:] if node.sometimes(0.1) else [*batch, node.shape[-1], node.graph.width()]
    node.operand("B", shape, is_weight=node.chance(0.7))


@rule("Gemm", 2)
def _gemm(node: Draft) -> None:
    (rows, depth), columns = node.shape[:: -1 if node.get("transA") else 1], node.graph.width()
    node.operand("B", [depth, columns][:: -1 if node.get("transB") else 1], is_weight=True)
    if node.graph.opset < 11 or node.chance(0.7):
        node.operand("C", node.broadcast([rows, columns], may_grow=False), is_weight=True)


@rule("Einsum", 1, 2, 2, 3, 3, 4)
def _einsum(node: Draft) -> None:
    first = "abcd"[: node.rank]
    sizes = dict(zip(first, node.shape, strict=True)) | {letter: node.integer(1, 4) for letter in "xy"}
    others = ["".join(node.random.permutation([*sizes])[: node.integer(1, 3)]) for _ in range(node.pick(0, 1, 1, 1, 2))]
    for index, term in enumerate(others, 1):
        node.operand(index, [sizes[letter] for letter in term])
    letters = sorted({*first, *"".join(others)})
    result = "".join(node.random.permutation(letters)[: node.integer(0, min(len(letters), 4))])
    equation = ",".join([first, *others]) + node.pick("", *[f"->{result}"] * 4)
    node.set(
        "equation",
        equation.replace("a", "...") if "a" in equation.partition("->")[2] and node.chance(0.3) else equation,
    )


@rule("Det", has_operand=False)
def _determinant(node: Draft) -> None:
    node.operand("X", [*node.pick([], [2]), *[node.integer(1, 4)] * 2], "plain")


@rule("BatchNormalization", 2, 3, 4, 4, 4, 5, is_image=True)
def _batch_norm(node: Draft) -> None:
    node.most_outputs = 1
    for index in range(1, 5):
        node.bind(index, node.x.dtype.name)
        node.operand(index, node.shape[1:2], "positive" if index == 4 else "", is_weight=True)


@rule("GroupNormalization InstanceNormalization", 3, 4, 4, 5, is_image=True)
def _instance_norm(node: Draft) -> None:
    node.set("num_groups", divisor(node, node.shape[1]))
    for index in (1, 2):
        node.operand(index, node.shape[1:2], is_weight=True)


@rule("LayerNormalization RMSNormalization", *ANY_AXIS)
def _layer_norm(node: Draft) -> None:
    node.bind(1, node.x.dtype.name)
    for index in range(1, node.integer(2, len(node.schema.inputs))):
        shape = node.shape[node.get("axis") :]
        node.operand(index, node.broadcast(shape, may_grow=False) if node.sometimes(0.1) else shape, is_weight=True)


@rule("LpNormalization", *ANY_AXIS)
def _lp_norm(node: Draft) -> None:
    node.maybe("p", 1)


@rule("MeanVarianceNormalization", 4)
def _standardise(node: Draft) -> None:
    # ONNX's own function for it is valid only with axes that are given.
    node.set("axes", node.pick([0, 2, 3], sorted(axis % 4 for axis in node.axes())))


@rule("LRN", 4, is_image=True)
def _local_response_norm(node: Draft) -> None:
    node.set("size", node.pick(1, 2, 3, 3, 5))


@rule("Attention", 4)
def _attention(node: Draft) -> None:
    batch, heads, queries, depth = node.shape
    shared, keys = divisor(node, heads), node.pick(queries, node.graph.size())
    node.bind("V", node.x.dtype.name)
    node.operand("K", [batch, shared, keys, depth], "plain")
    node.operand("V", [batch, shared, keys, node.pick(depth, node.graph.size())])
    node.most_outputs = 1
    node.maybe("scale", 0.5)
    if node.sometimes():
        node.bind("attn_mask", node.x.dtype.name)
        node.operand("attn_mask", [*node.pick([], [batch, 1], [batch, heads]), queries, keys], "plain")


@rule("RotaryEmbedding", 4)
def _rotary(node: Draft) -> None:
    batch, _, length, depth = node.shape
    has_positions = node.chance(0.5)
    for name in ("cos_cache", "sin_cache"):
        node.operand(name, [*([length + 2] if has_positions else [batch, length]), depth // 2], "fractions")
    if has_positions:
        node.set("position_ids", node.random.integers(0, length + 2, (batch, length)), fed_share=0.8)


@rule("GRU LSTM RNN", 3)
def _recurrent(node: Draft) -> None:
    direction = node.maybe("direction", node.pick("reverse", "bidirectional"))
    count, size = 1 + (direction == "bidirectional"), node.set("hidden_size", node.graph.width())
    (steps, batch), gates = (
        node.shape[:2][:: -1 if node.get("layout") else 1],
        {"RNN": 1, "GRU": 3, "LSTM": 4}[node.op_type],
    )
    for name, depth in (("W", node.shape[2]), ("R", size)):
        node.set(name, node.random.standard_normal((count, gates * size, depth)) / np.sqrt(depth + 1))
    node.maybe("B", node.random.standard_normal((count, 2 * gates * size)), share=0.7)
    node.maybe("sequence_lens", node.random.integers(1, steps + 1, batch), share=0.25)
    for name in ("initial_h", "initial_c"):
        if node.sometimes():
            node.operand(name, [batch, count, size] if node.get("layout") else [count, batch, size], "plain")
    node.maybe("P", node.random.standard_normal((count, 3 * size)), share=0.2)
    node.outputs = node.integer(1, node.most_outputs)
