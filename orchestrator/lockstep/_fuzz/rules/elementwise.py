"""Rules for pointwise operators, casts and reductions."""

import numpy as np
import onnx

from lockstep._fuzz.draft import Draft, rule
from lockstep._fuzz.values import draw_values

ANY_AXIS = (1, 2, 2, 3, 3, 4, 4, 5)


def output_type(node: Draft) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(node.graph.dtype(node.schema.outputs[0].dtypes)))


def scalar(node: Draft, name: str) -> object:
    dtype = node.x.dtype.name if name in node.schema.attributes else node.dtype(name)
    return draw_values(node.random, (), dtype, node.pick("plain", "ties"))[()]


@rule("Max Mean Min Sum")
def _variadic(node: Draft) -> None:
    for index in range(1, node.pick(1, 2, 2, 2, 3, 4)):
        node.operand(index, node.broadcast(node.shape))


@rule("Where")
def _where(node: Draft) -> None:
    for index in (1, 2):
        node.operand(index, node.broadcast(node.shape, may_grow=index == 1))


@rule("PRelu", *ANY_AXIS)
def _prelu(node: Draft) -> None:
    node.operand("slope", node.broadcast(node.shape, may_grow=False), is_weight=True)


@rule("Pow")
def _power(node: Draft) -> None:
    if node.chance(0.6):
        node.set("Y", node.pick(2, 2, 3, 1, 0, 0.5, -1, -0.5, -2))


@rule("Clip")
def _clip(node: Draft) -> None:
    limits = node.pick((0, 6), (-1, 1), sorted([scalar(node, "min"), scalar(node, "max")]), (1, 0))  # type: ignore[type-var]
    for name, limit in zip(("min", "max"), limits, strict=True):
        if node.chance(0.8):
            node.set(name, float(limit) if name in node.schema.attributes else limit)  # type: ignore[arg-type]


@rule("Cast")
def _cast(node: Draft) -> None:
    others = [name for name in node.graph.focus.dtypes if name != node.x.dtype and node.graph.focus.dtypes[name] > 1]
    wanted = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(node.pick(*others, node.x.dtype.name)))
    node.set("to", node.pick(wanted, output_type(node)))


@rule("CastLike")
def _cast_like(node: Draft) -> None:
    node.operand("target_type", node.graph.shape(node.integer(0, 1)))


@rule("BitShift")
def _shift(node: Draft) -> None:
    node.set("direction", node.pick("LEFT", "RIGHT"))
    node.operand("Y", node.broadcast(node.shape), "positive")


@rule("Gelu")
def _gelu(node: Draft) -> None:
    node.maybe("approximate", "tanh")


@rule("GeGLU SwiGLU", *ANY_AXIS)
def _gated(node: Draft) -> None:
    _gelu(node)
    node.operand(1, node.shape)


@rule("Dropout")
def _dropout(node: Draft) -> None:
    node.maybe("ratio", node.pick(0.0, 0.25, 0.5))
    # Before opset 12 it is open what the mask holds in inference.
    node.most_outputs = 2 if node.graph.opset >= 12 else 1


@rule("ArgMax ArgMin Hardmax LogCumSumExp LogSoftmax Softmax", *ANY_AXIS)
def _along_an_axis(_: Draft) -> None:
    pass


@rule(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
def _reduction(node: Draft) -> None:
    if node.rank and node.chance(0.8):
        node.set("axes", node.axes())


@rule("CumProd CumSum", *ANY_AXIS)
def _cumulative(node: Draft) -> None:
    node.set("axis", node.axis())
