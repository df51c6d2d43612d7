"""Replaces an operator by the function body with which ONNX itself defines it."""

import itertools
from typing import Any

import onnx
import onnx_ir as ir

_DOMAIN = "lockstep.bodies"
_numbers = itertools.count()


def body_opsets(op_type: str, opset: int) -> list[int]:
    """Returns the opsets for which ONNX has a body of the operator, as it is defined at `opset`."""
    if not onnx.defs.has(op_type, opset):
        return []
    schema: Any = onnx.defs.get_schema(op_type, opset)
    return sorted([*schema.function_opset_versions, *schema.context_dependent_function_opset_versions])


def _type_of(value: Any) -> bytes:
    return b"" if value is None else bytes(ir.serde.serialize_value(value).type.SerializeToString())


def call_body(model: Any, node: Any) -> bool:
    """Turns the node into a call of its body, which is still to be inlined, and says whether it has one."""
    opset = model.opset_imports[""]
    if not (version := max((one for one in body_opsets(node.op_type, opset) if one <= opset), default=0)):
        return False
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    if version in schema.function_opset_versions:
        data = schema.get_function_with_opset_version(version)
    else:
        given = ir.serde.serialize_node(node).SerializeToString()
        data = schema.get_context_dependent_function_with_opset_version(version, given, [*map(_type_of, node.inputs)])
    if not (body := onnx.FunctionProto.FromString(data)).node:
        return False
    for name, attribute in schema.attributes.items():
        if name not in node.attributes and attribute.default_value.type:
            node.attributes[name] = ir.serde.deserialize_attribute(attribute.default_value)
    body.domain, body.name = node.domain, node.op_type = _DOMAIN, f"{node.op_type}{next(_numbers)}"
    del body.output[len(node.outputs) :]
    function = ir.serde.deserialize_function(body)
    function.opset_imports[""], model.opset_imports[_DOMAIN] = opset, 1
    model.functions[function.identifier()] = function
    return True
