"""Hides the parts of TVM's IR that are spelled differently from one release to the next."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, relax, s_tir, tirx

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, usual, usual_shape
from lockstep_services.engines.tvm_lockstep.graph.views import Shape
from lockstep_services.engines.tvm_lockstep.symbols import extent_of, in_relax

MOST_ELEMENTS = 1 << 30


def _type_of(expr: Any) -> Any:
    return expr.struct_info if hasattr(relax, "TensorStructInfo") else expr.ty


def dtype_of(expr: Any) -> str:
    """Returns the name of a tensor's element type. It is empty for anything but a tensor."""
    kind = _type_of(expr)
    found = re.search(r"b?float[0-9]+\w*|u?int[0-9]+|bool", str(getattr(kind, "dtype", "")))
    return found[0] if found and hasattr(kind, "shape") else ""


def known_shape(expr: Any) -> Shape | None:
    """Returns the shape of a tensor, if that is known, and neither empty nor too large for an index of 32 bits."""
    sizes = known_sizes(expr)
    if not isinstance(getattr(_type_of(expr), "shape", None), relax.ShapeExpr) or None in sizes:
        return None
    return tuple(sizes) if min(usual_shape(sizes), default=1) > 0 and usual(math.prod(sizes)) < MOST_ELEMENTS else None


def known_sizes(expr: Any) -> list[Extent | None]:
    """Returns each size of a tensor that is known. The list is empty if the shape is not."""
    shape = getattr(_type_of(expr), "shape", None)
    return [*map(extent_of, shape.values)] if isinstance(shape, relax.ShapeExpr) else []


def tensor_type(shape: Sequence[Extent], dtype: str) -> Any:
    return (getattr(relax, "TensorStructInfo", None) or relax.TensorType)([*map(in_relax, shape)], dtype)


def shape_expression(shape: Sequence[Extent]) -> Any:
    return relax.ShapeExpr([*map(in_relax, shape)])


def primitive(extent: Extent) -> Any:
    """Returns a size as an operand of Relax."""
    return (getattr(relax, "prim_value", None) or relax.PrimValue)(in_relax(extent))


def integers(values: Iterable[Any]) -> list[int]:
    return [int(value) for value in values]


def number_in(expr: Any) -> float | None:
    """Returns the value of a scalar argument, if it is known."""
    while hasattr(expr, "value"):
        expr = expr.value
    return expr if isinstance(expr, int | float) else None


def constant_value(expr: Any) -> Array | None:
    field = {"Constant": "data", "GenericConst": "value"}.get(type(expr).__name__)
    value = getattr(expr, field) if field else None
    return value.numpy() if value is not None and hasattr(value, "numpy") else None


def operator_name(call: Any) -> str:
    return str(getattr(getattr(call, "op", None), "name", "")).removeprefix("relax.")


def text(value: str) -> Any:
    return (getattr(tirx, "StringImm", None) or ir.StringImm)(value)


def variable_like(value: Any) -> Any:
    return tirx.Var("value", getattr(value, "ty", None) or value.dtype)


def data_of(buffer: Any) -> Any:
    return tirx.buffer_data(buffer) if hasattr(tirx, "buffer_data") else buffer.data


def flat_buffer(pointer: Any, dtype: str) -> tuple[Any, Any]:
    """Returns a buffer of one axis at an address that need not be aligned, and the statement that declares it."""
    if hasattr(tirx, "buffer_data"):
        buffer = tirx.decl_buffer((MOST_ELEMENTS,), dtype, "flat", data_alignment=1)
        return buffer, tirx.DeclBuffer(buffer, data=pointer)
    buffer = tirx.decl_buffer((MOST_ELEMENTS,), dtype, "flat", pointer, data_alignment=1)
    return buffer, tirx.DeclBuffer(buffer)


def empty_block() -> Any:
    where = tirx if hasattr(tirx, "SBlock") else s_tir
    return where.SBlockRealize([], True, where.SBlock([], [], [], "root", tirx.Evaluate(0)))


def rewritten(statement: Any, changes: Mapping[type, Callable[[Any], Any]]) -> Any:
    """Replaces each expression of these types, the innermost first."""
    if hasattr(tvm_ffi, "structural_map"):
        return tvm_ffi.structural_map(statement, [*changes.items()])
    names = [f"tirx.{kind.__name__}" for kind in changes]
    return tirx.stmt_functor.ir_transform(statement, None, lambda expr: changes[type(expr)](expr), names)
