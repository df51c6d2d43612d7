"""Hides the parts of TVM's IR that are spelled differently from one release to the next."""

import re
from typing import Any

from tvm import relax

from lockstep_proto._tensors import Array


def _type_of(expr: Any) -> Any:
    return expr.struct_info if hasattr(relax, "TensorStructInfo") else expr.ty


def dtype_of(expr: Any) -> str:
    """Returns the name of a tensor's element type. It is empty for anything but a tensor."""
    kind = _type_of(expr)
    found = re.search(r"b?float[0-9]+\w*|u?int[0-9]+|bool", str(getattr(kind, "dtype", "")))
    return found[0] if found and hasattr(kind, "shape") else ""


def float_shape(expr: Any) -> list[int] | None:
    """Returns the shape of a float32 tensor, if it is known and not empty."""
    kind = _type_of(expr)
    if dtype_of(expr) != "float32" or not isinstance(getattr(kind, "shape", 0), relax.ShapeExpr):
        return None
    sizes = [getattr(size, "value", 0) for size in kind.shape.values]
    return sizes if all(isinstance(size, int) and size > 0 for size in sizes) else None


def constant_value(expr: Any) -> Array | None:
    field = {"Constant": "data", "GenericConst": "value"}.get(type(expr).__name__)
    value = getattr(expr, field) if field else None
    return value.numpy() if value is not None and hasattr(value, "numpy") else None


def with_arguments(call: Any, arguments: list[Any]) -> Any:
    return relax.Call(call.op, arguments, call.attrs)


def operator_name(call: Any) -> str:
    return str(getattr(getattr(call, "op", None), "name", "")).removeprefix("relax.")


def mutate(module: Any, mutator: Any) -> Any:
    mutator.builder_.update_func(module.get_global_var("main"), mutator.visit_expr(module["main"]))
    return mutator.builder_.get()
