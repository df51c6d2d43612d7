"""Reads from ONNX's schemas which operators there are, and what each takes."""

import functools
import re
from typing import Any

import numpy as np
import onnx

from lockstep_proto._tensors import DTYPES

LATEST_OPSET: int = onnx.defs.onnx_opset_version()
_OPTION = onnx.defs.OpSchema.FormalParameterOption
_DTYPE_OF = {
    f"tensor({onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name))).lower()})": name
    for name in DTYPES
}
# The schemas call these random too, but they are not in inference.
_DETERMINISTIC = ("AffineGrid", "Dropout")
# These have no rule, and need one: their operands are containers, files or tables, or the evaluator lacks them.
_LEFT_OUT = re.compile("ImageDecoder|MaxRoiPool|MelWeightMatrix|Optional.*|Scatter|TfIdfVectorizer")


def schema_of(op_type: str, opset: int) -> Any:
    return onnx.defs.get_schema(op_type, opset)


def is_optional(formal: Any) -> bool:
    return bool(formal.option == _OPTION.Optional)


def is_variadic(formal: Any) -> bool:
    return bool(formal.option == _OPTION.Variadic)


def formal_input(schema: Any, index: int) -> Any:
    return schema.inputs[min(index, len(schema.inputs) - 1)]


def dtypes_of(formal: Any) -> list[str]:
    """Returns the types of an input or an output that the services can send."""
    return sorted(_DTYPE_OF[text] for text in formal.types if text in _DTYPE_OF)


def attribute_default(schema: Any, name: str) -> Any:
    default = schema.attributes[name].default_value
    return plain_value(default) if default.type else None


def plain_value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [one.decode(errors="replace") if isinstance(one, bytes) else one for one in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _can_be_compared(schema: Any) -> bool:
    is_random = schema.node_determinism == onnx.defs.OpSchema.NodeDeterminism.NonDeterministic
    takes_tensors = all(dtypes_of(formal) for formal in (*schema.inputs, *schema.outputs))
    is_left_out = _LEFT_OUT.fullmatch(schema.name)
    return (not is_random or schema.name in _DETERMINISTIC) and takes_tensors and not (schema.deprecated or is_left_out)


@functools.cache
def operators(opset: int) -> tuple[str, ...]:
    """Returns the default domain's deterministic operators on plain tensors."""
    names = {one.name for one in onnx.defs.get_all_schemas() if not one.domain}
    return tuple(
        name for name in sorted(names) if onnx.defs.has(name, opset) and _can_be_compared(schema_of(name, opset))
    )
