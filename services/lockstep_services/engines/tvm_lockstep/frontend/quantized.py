"""Holds the rules for quantized tensors, and finds the products that can run on integers.

Between kernels a quantized tensor's codes run from 0 to 255, since that is what the CPU's instructions take.
"""

from collections.abc import Callable

import numpy as np

from lockstep_services.engines.tvm_lockstep.compat import dtype_of, known_shape, operator_name
from lockstep_services.engines.tvm_lockstep.frontend.reader import Codes, Expr, Reader
from lockstep_services.engines.tvm_lockstep.frontend.rules import RULES
from lockstep_services.engines.tvm_lockstep.graph.nodes import Node
from lockstep_services.engines.tvm_lockstep.graph.views import compact

_OFFSETS = {"uint8": 0, "int8": 128}


def _single(reader: Reader, expr: Expr, offset: int = 0) -> Node | None:
    if known_shape(expr) not in ((), (1,)):
        return None
    node = reader.graph.reshape(reader.tensor(expr), ())
    return reader.graph.apply("add", node, offset) if offset else node


def _parameters(reader: Reader, call: Expr, dtype: str) -> tuple[Node, Node] | None:
    if dtype not in _OFFSETS or dtype_of(call.args[1]) != "float32":
        return None
    scale, zero = _single(reader, call.args[1]), _single(reader, call.args[2], _OFFSETS[dtype])
    return (scale, zero) if scale and zero else None


def _quantize(reader: Reader, call: Expr) -> None:
    """Notes the codes for the operators that know them. Any other gets them from TVM."""
    graph = reader.graph
    if dtype_of(call.args[0]) == "float32" and (parameters := _parameters(reader, call, dtype_of(call))):
        steps = graph.apply("nearbyint", graph.apply("divide", reader.tensor(call.args[0]), parameters[0]))
        node = graph.apply("to_code", graph.apply("add", steps, parameters[1]), dtype=reader.layers.code_type)
        reader.quantization.codes[call] = Codes(node, *parameters)


def _dequantize(reader: Reader, call: Expr) -> Node | None:
    source = reader.quantization.codes.get(reader.definition(call.args[0]))
    parameters = source and dtype_of(call) == "float32" and _parameters(reader, call, dtype_of(call.args[0]))
    if not (source and parameters):
        return None
    reader.quantization.codes[call] = Codes(source.node, *parameters)
    return reader.graph.apply("dequantize", source.node, parameters[1], parameters[0])


def in_integers(reader: Reader, call: Expr, axis: int, layer: Callable[[Node, Node, Node], Node]) -> Node | None:
    """Returns a product of dequantized operands, if it can run on integers. `axis` is that of the weights' filters."""
    graph, quantization = reader.graph, reader.quantization
    codes = quantization.codes.get(reader.definition(call.args[0]))
    factors = quantization.weights.get(reader.tensor(call.args[1]))
    if codes and factors and reader.layers.cpu.byte_products and codes.zero.op == "constant":
        by_filter = compact(np.moveaxis(factors[1].attribute, axis, -1))
        scales = by_filter[(0,) * (by_filter.ndim - 1)]
        if (by_filter == scales).all():
            quantization.integer_products += 1
            scales = scales.reshape(-1, *[1] * (by_filter.ndim - 2 if axis == 0 else 0))
            scale = graph.apply("multiply", graph.constant(scales), codes.scale)
            return graph.apply("multiply", layer(codes.node, factors[0], codes.zero), scale)
    quantization.float_products += bool(codes or factors)
    return None


def _codes_less_zero(reader: Reader, expr: Expr) -> tuple[Node, Node] | None:
    """Returns the codes and the zero point of an operand that the importer has widened to int32."""
    call, zero = reader.definition(expr), None
    if operator_name(call) == "subtract":
        call, zero = reader.definition(call.args[0]), call.args[1]
    codes = reader.quantization.codes.get(reader.definition(call.args[0])) if operator_name(call) == "astype" else None
    if not codes or (offset := _OFFSETS.get(dtype_of(call.args[0]))) is None:
        return None
    point = reader.graph.constant(offset) if zero is None else _single(reader, zero, offset)
    return (codes.node, point) if point else None


def _cast(reader: Reader, call: Expr) -> Node | None:
    """Takes MatMulInteger together with the cast that follows it, as dynamic quantization writes them."""
    product, graph = reader.definition(call.args[0]), reader.graph
    if operator_name(product) != "matmul" or (dtype_of(product), dtype_of(call)) != ("int32", "float32"):
        return _FLOAT_CAST(reader, call)
    left, steps = _codes_less_zero(reader, product.args[0]), reader.values(product.args[1])
    if not left or steps is None or min(len(left[0].shape), steps.ndim) < 2:
        return None
    if reader.layers.cpu.byte_products and steps.min() >= -128 and steps.max() <= 127:
        reader.quantization.integer_products += 1
        return reader.layers.matmul(left[0], graph.constant(steps.astype(np.int8)), left[1])
    reader.quantization.float_products += 1
    return reader.layers.matmul(graph.apply("subtract", *left), graph.constant(steps.astype(np.float32)))


_FLOAT_CAST = RULES["astype"]
RULES |= {"quantize": _quantize, "dequantize": _dequantize, "astype": _cast}
