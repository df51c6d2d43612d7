"""Imports onnx2pytorch without torchvision, unless the model has one of the five operators that need it.

Some releases of PyTorch and most users' own builds have no torchvision, and it is slow to import.
"""

import importlib
import sys
from collections.abc import Iterator
from types import ModuleType

import onnx

from lockstep_services.engine_api.adapter import refusing
from lockstep_services.engine_api.onnx_models import describe_node

_NEED_TORCHVISION = ("DeformConv", "ImageDecoder", "MaxRoiPool", "NonMaxSuppression", "RoiAlign")
_MODULES = ("torchvision", "torchvision.io", "torchvision.ops")
_NAMES = ("ImageReadMode", "decode_image", "deform_conv2d", "roi_align", "roi_pool")


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def import_converter(model: onnx.ModelProto) -> ModuleType:
    if "torchvision" in sys.modules:
        return importlib.import_module("onnx2pytorch")
    if node := next((node for node in _nodes(model.graph) if node.op_type in _NEED_TORCHVISION), None):
        # An earlier model in this process may have had it imported with the placeholder.
        for name in [name for name in sys.modules if name.partition(".")[0] == "onnx2pytorch"]:
            del sys.modules[name]
        with refusing(f"{describe_node(node)} needs a torchvision that goes with this PyTorch"):
            return importlib.import_module("onnx2pytorch")
    placeholder = ModuleType("torchvision")
    vars(placeholder).update(dict.fromkeys(_NAMES))
    sys.modules.update(dict.fromkeys(_MODULES, placeholder))
    try:
        return importlib.import_module("onnx2pytorch")
    finally:
        for name in _MODULES:
            del sys.modules[name]
