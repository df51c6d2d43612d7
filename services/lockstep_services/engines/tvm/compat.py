"""Hides the parts of TVM's IR that are spelled differently from one release to the next."""

from typing import Any

from tvm import relax

from lockstep_proto._tensors import Array


def _type_of(expr: Any) -> Any:
    return expr.struct_info if hasattr(relax, "TensorStructInfo") else expr.ty


def float_shape(expr: Any) -> list[int] | None:
    """Returns the shape of a float32 tensor, if it is known and not empty."""
    kind = _type_of(expr)
    if "float32" not in str(getattr(kind, "dtype", "")) or not isinstance(getattr(kind, "shape", 0), relax.ShapeExpr):
        return None
    sizes = [getattr(size, "value", 0) for size in kind.shape.values]
    return sizes if all(isinstance(size, int) and size > 0 for size in sizes) else None


def constant_value(expr: Any) -> Array | None:
    field = {"Constant": "data", "GenericConst": "value"}.get(type(expr).__name__)
    value = getattr(expr, field) if field else None
    return value.numpy() if value is not None and hasattr(value, "numpy") else None


def with_arguments(call: Any, arguments: list[Any]) -> Any:
    return relax.Call(call.op, arguments, call.attrs)
