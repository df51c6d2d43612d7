"""Reads from ONNX's schemas which operators there are, and what each takes."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Formal:
    """Describes an input or an output."""

    name: str
    # Those that have the same one have the same type.
    type_name: str
    # These are the types that it may have and that the services can send.
    dtypes: Sequence[str]
    is_optional: bool
    is_variadic: bool


@dataclass(frozen=True)
class Attribute:
    kind: Any
    is_required: bool
    default: Any


@dataclass(frozen=True)
class Schema:
    """Holds what is needed of ONNX's own schema, which copies its parts whenever they are read."""

    original: Any
    since: int
    inputs: Sequence[Formal]
    outputs: Sequence[Formal]
    least_outputs: int
    attributes: Mapping[str, Attribute]

    def input(self, index: int) -> Formal:
        """The last input may be variadic."""
        return self.inputs[min(index, len(self.inputs) - 1)]


def _formal(given: Any) -> Formal:
    dtypes = sorted(_DTYPE_OF[text] for text in given.types if text in _DTYPE_OF)
    return Formal(
        given.name, given.type_str, dtypes, given.option == _OPTION.Optional, given.option == _OPTION.Variadic
    )


@functools.cache
def schema_of(op_type: str, opset: int) -> Schema:
    original = onnx.defs.get_schema(op_type, opset)
    attributes = {
        name: Attribute(one.type, one.required, plain_value(one.default_value) if one.default_value.type else None)
        for name, one in sorted(original.attributes.items())
    }
    inputs, outputs = [*map(_formal, original.inputs)], [*map(_formal, original.outputs)]
    return Schema(original, original.since_version, inputs, outputs, original.min_output, attributes)


def plain_value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [one.decode(errors="replace") if isinstance(one, bytes) else one for one in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _can_be_compared(schema: Schema) -> bool:
    original = schema.original
    is_random = original.node_determinism == onnx.defs.OpSchema.NodeDeterminism.NonDeterministic
    if original.deprecated or _LEFT_OUT.fullmatch(original.name) or (is_random and original.name not in _DETERMINISTIC):
        return False
    return all(formal.dtypes for formal in (*schema.inputs, *schema.outputs))


@functools.cache
def operators(opset: int) -> tuple[str, ...]:
    """Returns the default domain's deterministic operators on plain tensors."""
    names = {one.name for one in onnx.defs.get_all_schemas() if not one.domain}
    return tuple(
        name for name in sorted(names) if onnx.defs.has(name, opset) and _can_be_compared(schema_of(name, opset))
    )
