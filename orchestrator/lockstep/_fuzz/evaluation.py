"""Computes a node's results, and accepts the node only if the specification leaves no doubt about them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from lockstep._fuzz.corrections import CORRECTIONS
from lockstep._fuzz.defined import Call, is_defined, is_integer_arithmetic
from lockstep._fuzz.sample import Node, Sample, declared
from lockstep._fuzz.schemas import schema_of
from lockstep_proto._tensors import DTYPES, Array

MOST_ELEMENTS = 1 << 17
_MOST_AXES = 6
# These loop over their results in Python.
_SLOW = {"DeformConv": 60, "GridSample": 300, "RoiAlign": 200, "Col2Im": 2000}
# The evaluator lacks the earlier versions of these, which compute the same.
_OLDEST_EVALUATED = {"DequantizeLinear": 19, "OneHot": 11}
# ONNX's shape inference reads only small operands, such as shapes and axes.
_MOST_INFERRED_ELEMENTS = 32

Evaluate = Callable[[Mapping[str, Array]], list[Array]]


class Invalid(Exception):
    """Says that a node breaks the specification, or that the specification does not settle its result."""


def evaluator(node: Node, opset: int, values: Mapping[str, Array]) -> Evaluate:
    """Returns a function that computes the node, for tensors of the same types as in `values`."""
    names = [*dict.fromkeys(filter(None, node.inputs))]
    if correction := CORRECTIONS.get(node.op_type):
        return lambda given: _quietly(lambda: correction(Call.of(node, opset, given)))[: len(node.outputs)]
    inputs = [declared(name, values[name].dtype, values[name].shape) for name in names]
    outputs = [*map(onnx.helper.make_empty_tensor_value_info, node.outputs)]
    graph = onnx.helper.make_graph([node.proto(opset)], "", inputs, outputs)
    reference = ReferenceEvaluator(graph, opsets={"": max(opset, _OLDEST_EVALUATED.get(node.op_type, 0))})
    # Some of the evaluator's operators write into their inputs.
    return lambda given: _quietly(lambda: reference.run(None, {name: given[name].copy() for name in names}))


def _quietly(compute: Callable[[], Any]) -> list[Array]:
    with np.errstate(all="ignore"):
        return [np.array(one, order="C") for one in compute()]


def _inferred(node: Node, opset: int, values: Mapping[str, Array]) -> list[tuple[int, list[int | None] | None]]:
    """Returns each output's element type and shape, as far as ONNX's shape inference knows them."""
    arrays = {name: values[name] for name in node.inputs if name}
    types = {name: declared(name, array.dtype, array.shape).type for name, array in arrays.items()}
    data = {name: onnx.numpy_helper.from_array(x) for name, x in arrays.items() if x.size <= _MOST_INFERRED_ELEMENTS}
    opsets = [onnx.helper.make_opsetid("", opset)]
    found = onnx.shape_inference.infer_node_outputs(
        schema_of(node.op_type, opset).original, node.proto(opset), types, data, opset_imports=opsets
    )
    tensors = (found.get(name, onnx.TypeProto()).tensor_type for name in node.outputs)
    return [
        (
            one.elem_type,
            [x.dim_value if x.HasField("dim_value") else None for x in one.shape.dim]
            if one.HasField("shape")
            else None,
        )
        for one in tensors
    ]


def _fits(array: Array, element_type: int, shape: Sequence[int | None] | None) -> bool:
    has_type = element_type in (0, onnx.helper.np_dtype_to_tensor_dtype(array.dtype))
    has_shape = shape is None or (
        len(shape) == array.ndim and all(size in (None, real) for size, real in zip(shape, array.shape, strict=True))
    )
    is_plain = array.dtype.name in DTYPES and array.size <= MOST_ELEMENTS and array.ndim <= _MOST_AXES
    return has_type and has_shape and is_plain


def _is_whole_and_in_range(node: Node, opset: int, values: Mapping[str, Array], results: Sequence[Array]) -> bool:
    """Computes integers again as floats, since the specification says neither how they overflow nor how they round."""
    wide = {name: values[name] for name in node.inputs if name}
    wide |= {name: x.astype(np.float64) for name, x in wide.items() if x.dtype == values[node.inputs[0]].dtype}
    parameters = (name for formal, name in node.named_inputs(opset) if formal in ("axis", "axes", "indices"))
    wide |= {name: values[name] for name in parameters}
    [exact, *_] = evaluator(node, opset, wide)(wide)
    return bool(np.allclose(np.trunc(exact) if node.op_type == "Div" else exact, results[0], rtol=1e-12, atol=0))


def evaluate_node(node: Node, opset: int, values: Mapping[str, Array]) -> dict[str, Array]:
    """Raises Invalid unless shape inference and the reference evaluator both accept the node, and agree on it."""
    try:
        inferred = _inferred(node, opset, values)
        sizes = (math.prod(size or 1 for size in shape or ()) for _, shape in inferred)
        call = Call.of(node, opset, values)
        if max(sizes) > _SLOW.get(node.op_type, MOST_ELEMENTS):
            raise Invalid("it is too large")
        results = evaluator(node, opset, values)(values)
        if not all(_fits(array, *kind) for array, kind in zip(results, inferred, strict=True)):
            raise Invalid("shape inference and the evaluator disagree")
        if not is_defined(call, results):
            raise Invalid("its result is left open")
        if is_integer_arithmetic(call) and not _is_whole_and_in_range(node, opset, values, results):
            raise Invalid("its integers overflow or round")
    except Invalid:
        raise
    except Exception as error:  # The evaluator refuses a node with any kind of exception.
        raise Invalid(f"{type(error).__name__}: {error}") from error
    return dict(zip(node.outputs, results, strict=True))


def evaluated(sample: Sample) -> Sample:
    """Returns the sample with new values for what its nodes make. Raises Invalid."""
    values = {name: sample.values[name] for name in sample.leaves}
    for node in sample.nodes:
        values |= evaluate_node(node, sample.opset, values)
    return replace(sample, values=values)
