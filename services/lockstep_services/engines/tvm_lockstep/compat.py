"""Hides the parts of TVM's IR that are spelled differently from one release to the next."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tvm import ir, relax, s_tir, tirx

from lockstep_proto._tensors import Array


def _type_of(expr: Any) -> Any:
    return expr.struct_info if hasattr(relax, "TensorStructInfo") else expr.ty


def dtype_of(expr: Any) -> str:
    """Returns the name of a tensor's element type. It is empty for anything but a tensor."""
    kind = _type_of(expr)
    found = re.search(r"b?float[0-9]+\w*|u?int[0-9]+|bool", str(getattr(kind, "dtype", "")))
    return found[0] if found and hasattr(kind, "shape") else ""


def known_shape(expr: Any) -> tuple[int, ...] | None:
    """Returns the shape of a tensor, if that is known, and neither empty nor too large for an index of 32 bits."""
    shape = getattr(_type_of(expr), "shape", None)
    if not isinstance(shape, relax.ShapeExpr):
        return None
    sizes = tuple(getattr(size, "value", 0) for size in shape.values)
    return sizes if all(isinstance(size, int) and size > 0 for size in sizes) and math.prod(sizes) < 1 << 30 else None


def known_sizes(expr: Any) -> list[int | None]:
    """Returns each size of a tensor that is known. The list is empty if the shape is not."""
    shape = getattr(_type_of(expr), "shape", None)
    sizes = (getattr(size, "value", None) for size in shape.values) if isinstance(shape, relax.ShapeExpr) else ()
    return [size if isinstance(size, int) else None for size in sizes]


def tensor_type(shape: Sequence[int], dtype: str) -> Any:
    return (getattr(relax, "TensorStructInfo", None) or relax.TensorType)(shape, dtype)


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


def flat_alias(parameter: Any, size: int, dtype: str) -> tuple[Any, Any]:
    """Returns a buffer of one axis on a parameter's memory, and the statement that declares it."""
    if hasattr(tirx, "buffer_data"):
        alias = tirx.decl_buffer((size,), dtype, "flat")
        return alias, tirx.DeclBuffer(alias, data=tirx.buffer_data(parameter))
    alias = tirx.decl_buffer((size,), dtype, "flat", parameter.data)
    return alias, tirx.DeclBuffer(alias)


def empty_block() -> Any:
    where = tirx if hasattr(tirx, "SBlock") else s_tir
    return where.SBlockRealize([], True, where.SBlock([], [], [], "root", tirx.Evaluate(0)))
