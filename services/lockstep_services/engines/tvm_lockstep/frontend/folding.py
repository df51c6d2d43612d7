"""Computes operators whose operands are all constants. NumPy does the usual ones, since TVM compiles each."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm_lockstep.compat import constant_value, dtype_of, integers, known_shape, operator_name
from lockstep_services.engines.tvm_lockstep.frontend.reader import Expr, Reader
from lockstep_services.engines.tvm_lockstep.graph.nodes import Node
from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, is_fixed
from lockstep_services.engines.tvm_lockstep.symbols import extent_of

# These give the same in NumPy as in TVM.
_EXACT: dict[str, Callable[..., Array]] = {
    name: getattr(np, name)
    for name in (
        "add",
        "subtract",
        "multiply",
        "negative",
        "sqrt",
        "less",
        "greater",
        "equal",
        "not_equal",
        "logical_not",
        "where",
        "isnan",
    )
}
# TVM would compute these without a check of their indices.
_CHECKED = ("gather_elements", "gather_nd", "scatter_elements")
_RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten")


def _rearranged(reader: Reader, call: Expr) -> Node:
    graph, source = reader.graph, reader.node(call.args[0])

    def move(x: Node) -> Node:
        if operator_name(call) in _RESHAPES:
            return graph.reshape(x, known_shape(call) or ())
        return graph.permute(x, integers(call.attrs.axes or range(len(x.shape))[::-1]))

    result = move(source)
    if factors := reader.quantization.weights.get(source):
        reader.quantization.weights[result] = move(factors[0]), move(factors[1])
    return result


def _dequantized(reader: Reader, call: Expr, codes: Array, scale: Array, zero: Array) -> Node | None:
    if codes.dtype.name not in ("int8", "uint8", "int32") or scale.dtype != np.float32 or dtype_of(call) != "float32":
        return None
    axis = int(call.attrs.axis) % max(codes.ndim, 1)
    along = [-1 if index == axis and scale.size > 1 else 1 for index in range(codes.ndim)]
    steps, scales = codes.astype(np.int32) - zero.reshape(along if zero.size > 1 else ()), scale.reshape(along)
    result = reader.graph.constant(np.asarray(steps.astype(np.float32) * scales))
    if codes.ndim > 1 and steps.min() >= -128 and steps.max() <= 127:
        factors = steps.astype(np.int8), np.broadcast_to(scales, codes.shape)
        reader.quantization.weights[result] = reader.graph.constant(factors[0]), reader.graph.constant(factors[1])
    return result


def _taken(attributes: Any, data: Array, indices: Array) -> Array | None:
    """Leaves a bad index to the check at run time."""
    axis = None if attributes.axis is None else int(attributes.axis)
    size = data.size if axis is None else data.shape[axis]
    return np.take(data, indices, axis) if ((indices >= 0) & (indices < size)).all() else None


def _scattered(attributes: Any, data: Array, indices: Array, updates: Array) -> Array | None:
    ends = np.array(data.shape[: indices.shape[-1]])
    if str(attributes.reduction) != "update" or not ((indices >= -ends) & (indices < ends)).all():
        return None
    result = data.copy()
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result


_INDEXED: dict[str, Callable[..., Array | None]] = {"take": _taken, "scatter_nd": _scattered}


def _by_tvm(reader: Reader, call: Expr) -> Array | None:
    builder = relax.BlockBuilder()
    with builder.function("main", []):
        with builder.dataflow():
            for variable in relax.analysis.free_vars(call):
                builder.emit_normalized(relax.VarBinding(variable, relax.const(np.array(reader.values(variable)))))
            result = builder.emit_output(builder.emit(call))
        builder.emit_func_output(result)
    module = builder.get()
    if operator_name(call) == "call_tir":
        module[call.args[0]] = reader.module[call.args[0]]
    main = tvm.transform.Sequential([relax.transform.FoldConstant(), relax.transform.CanonicalizeBindings()])(module)[
        "main"
    ]
    found = main.body.body
    return constant_value(relax.analysis.get_var2val(main).get(found, found) if isinstance(found, relax.Var) else found)


def slice_bounds(reader: Reader, call: Expr) -> list[tuple[Extent, ...]]:
    """Returns the axis, the start, the end and any step, for each axis of a strided slice. An unknown one is None."""
    lists = (map(extent_of, getattr(reader.definition(one), "fields", [None])) for one in list(call.args)[1:])
    return [*zip(*lists, strict=False)]


def folded(reader: Reader, value: Expr) -> Node | None:
    if not isinstance(value, relax.Call):
        return None if (values := reader.values(value)) is None else reader.graph.constant(values)
    name, operands = operator_name(value), [reader.values(operand) for operand in value.args]
    if name == "strided_slice" and not all(is_fixed(*bounds) for bounds in slice_bounds(reader, value)):
        return None
    known = [one for one in operands if one is not None]
    if name in (*_RESHAPES, "permute_dims") and operands[0] is not None:
        return _rearranged(reader, value)
    if name == "dequantize" and len(known) == 3 and (node := _dequantized(reader, value, *known)):
        return node
    with np.errstate(all="ignore"):
        if len(known) == len(operands) and name in _EXACT:
            values = _EXACT[name](*known)
        elif name == "astype" and known and (known[0].dtype.kind != "f" or "float" in dtype_of(value)):
            values = known[0]
        elif name == "broadcast_to" and operands[0] is not None:
            values = np.broadcast_to(operands[0], known_shape(value) or ())
        elif name == "strided_slice" and operands[0] is not None:
            values = operands[0]
            for axis, *bounds in slice_bounds(reader, value):
                values = np.take(values, range(values.shape[axis])[slice(*bounds)], axis)
        elif name in _INDEXED and len(known) == len(operands):
            if (values := _INDEXED[name](value.attrs, *known)) is None:
                return None
        elif name in _CHECKED or (values := _by_tvm(reader, value)) is None:
            return None
        return reader.graph.constant(np.asarray(values, dtype_of(value)))
