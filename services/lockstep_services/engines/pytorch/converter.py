"""Hands single nodes to onnx2pytorch, for the rare operators that Lockstep's importer has no translation of.

The converter sees one node whose operands are all inputs. That is how ONNX's node tests check it, whereas its
handling of whole graphs and of initializers is often silently wrong.
"""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch

from lockstep_services.engine_api.adapter import UnsupportedNode, last_line
from lockstep_services.engine_api.onnx_models import attributes_of
from lockstep_services.engines.pytorch.converter_import import import_converter
from lockstep_services.engines.pytorch.dtypes import element_type
from lockstep_services.engines.pytorch.node import Node
from lockstep_services.engines.pytorch.replacements import replacement

# Lockstep translates the forms of these that models use, and the converter is right on the others.
_PARTLY_TRANSLATED = (
    "AffineGrid",
    "Attention",
    "BatchNormalization",
    "Col2Im",
    "Dropout",
    "GridSample",
    "MaxPool",
    "QuantizeLinear",
)


def may_convert(node: Node, error: Exception) -> bool:
    """Says whether the converter may try a node whose translation raised `error`."""
    if isinstance(error, UnsupportedNode):
        return node.op_type in _PARTLY_TRANSLATED
    # PyTorch has few kernels for the wider unsigned types, and the converter works around that.
    return "not implemented for 'UInt" in str(error)


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if not isinstance(value, torch.Tensor):
        return onnx.ValueInfoProto(name=name)
    return onnx.helper.make_tensor_value_info(name, element_type(value), value.shape)


def converted(node: Node, opsets: Sequence[onnx.OperatorSetIdProto], *, is_known: bool) -> Callable[[Node], Any]:
    """Returns a translation of the node by the converter."""
    if node.proto.domain and not node.proto.domain.startswith("ai.onnx") and not is_known:
        raise UnsupportedNode(f"the PyTorch importer has no operators of the domain {node.proto.domain}")
    if not importlib.util.find_spec("onnx2pytorch"):  # TorchWrapper runs in the user's own environment.
        raise UnsupportedNode("this operator needs another package: pip install --no-deps onnx2pytorch==0.6.0")
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    given = [index for index in range(len(proto.input)) if node.has(index)]
    for index in given:
        proto.input[index] = f"input{index}"
    proto.output[:] = [f"output{index}" for index in range(node.output_count)]
    inputs = [_declared(proto.input[index], node[index]) for index in given]
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output]
    model = onnx.helper.make_model(onnx.helper.make_graph([proto], "node", inputs, outputs), opset_imports=opsets)
    converter = import_converter(model)
    try:
        module = converter.ConvertModel(model).eval()
    except Exception as error:
        if "Conversion not implemented" in str(error):
            raise UnsupportedNode("the PyTorch importer lacks this operator") from error
        raise UnsupportedNode(f"onnx2pytorch cannot take it: {last_line(error)}") from error
    name = module.mapping[proto.output[0]]
    setattr(module, name, replacement(proto, getattr(module, name), node.opset))
    node.ignore(*attributes_of(proto))

    def translate(node: Node) -> Any:
        made = module(*(node[index] for index in given))
        return tuple(made) if node.output_count > 1 else made

    return translate
