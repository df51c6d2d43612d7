"""Joins ONNX nodes back into the calls that a model written in PyTorch makes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch

from lockstep_services.engine_api.onnx_models import attributes_of

# No valid operator has a dot in its name.
LINEAR, RELU_IN_PLACE, STANDARDISE = "torch.Linear", "torch.ReluInPlace", "torch.Standardise"
# These never return a view of an input, so their result may be overwritten.
_FRESH_RESULTS = ("Add", "BatchNormalization", "Conv", "Gemm", "MatMul", LINEAR)


def _layer_norm(
    last: onnx.NodeProto, makers: Mapping[str, onnx.NodeProto], uses: Counter[str], constants: Mapping[str, Any]
) -> tuple[onnx.NodeProto, list[str]] | None:
    """Matches the nodes that exporters write for a norm over the last axis before opset 17, up to the division.

    It returns one node for them, and the tensors that are then no longer made.
    """
    inner: list[str] = []

    def operands(name: str, op_type: str, readers: int = 1) -> Sequence[str]:
        node = makers[name]
        settings = attributes_of(node)
        if op_type == "ReduceMean":
            axes = settings.pop("axes", None) or constants[node.input[1]].tolist()
            settings = {} if axes == [-1] and settings.get("keepdims", 1) else {"axes": axes}
        if (node.op_type, node.domain, uses[name], settings) != (op_type, "", readers, {}):
            raise LookupError
        inner.append(name)
        return node.input

    def scalar(name: str) -> float:
        # In float16 the separate steps round and overflow, where the one call does not.
        if constants[name].ndim or constants[name].dtype != torch.float32:
            raise LookupError
        return float(constants[name])

    try:
        centred, deviation = last.input
        variance, epsilon = operands(operands(deviation, "Sqrt")[0], "Add")
        base, power = operands(operands(variance, "ReduceMean")[0], "Pow")
        x, mean = operands(centred, "Sub", readers=2)
        if (base, scalar(power), operands(mean, "ReduceMean")[0]) == (centred, 2, x):
            return onnx.helper.make_node(STANDARDISE, [x], last.output, last.name, epsilon=scalar(epsilon)), inner
    except LookupError:
        pass
    return None


def fuse(nodes: Sequence[onnx.NodeProto], uses: Counter[str], constants: Mapping[str, Any]) -> list[onnx.NodeProto]:
    """Rejoins `linear` and `layer_norm`, and lets Relu overwrite a tensor that nothing else reads.

    A GELU stays in its parts, because `gelu` turns infinity into NaN and they do not.
    """
    fused: dict[str, onnx.NodeProto] = {}

    def sole_source(name: str) -> str:
        return fused[name].op_type if name in fused and uses[name] == 1 and not fused[name].domain else ""

    for node in nodes:
        if node.op_type == "Relu" and not node.domain and sole_source(node.input[0]) in _FRESH_RESULTS:
            node = onnx.helper.make_node(RELU_IN_PLACE, node.input, node.output, node.name)
        elif node.op_type == "Div" and not node.domain and (found := _layer_norm(node, fused, uses, constants)):
            node, inner = found
            for name in inner:
                del fused[name]
        elif node.op_type == "Add" and not node.domain and not node.attribute:
            for product, bias in (node.input, node.input[::-1]):
                if sole_source(product) == "MatMul" and bias in constants:
                    weight = constants.get(fused[product].input[1])
                    if weight is not None and weight.ndim == 2 and constants[bias].shape == weight.shape[1:]:
                        matmul = fused.pop(product)
                        node = onnx.helper.make_node(LINEAR, [*matmul.input, bias], node.output, matmul.name)
        fused[next(filter(None, node.output))] = node
    return list(fused.values())
