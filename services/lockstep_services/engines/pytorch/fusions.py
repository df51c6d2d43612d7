"""Joins ONNX nodes back into the calls that a model written in PyTorch makes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

# No valid operator has a dot in its name.
LINEAR, RELU_IN_PLACE = "torch.Linear", "torch.ReluInPlace"
# These never return a view of an input, so their result may be overwritten.
_FRESH_RESULTS = ("Add", "BatchNormalization", "Conv", "Gemm", "MatMul", LINEAR)


def fuse(nodes: Sequence[onnx.NodeProto], uses: Counter[str], constants: Mapping[str, Any]) -> list[onnx.NodeProto]:
    """Turns a MatMul and its bias into one `linear`, and lets Relu overwrite a tensor that nothing else reads."""
    fused: dict[str, onnx.NodeProto] = {}

    def sole_source(name: str) -> str:
        return fused[name].op_type if name in fused and uses[name] == 1 and not fused[name].domain else ""

    for node in nodes:
        if node.op_type == "Relu" and not node.domain and sole_source(node.input[0]) in _FRESH_RESULTS:
            node = onnx.helper.make_node(RELU_IN_PLACE, node.input, node.output, node.name)
        elif node.op_type == "Add" and not node.domain and not node.attribute:
            for product, bias in (node.input, node.input[::-1]):
                if sole_source(product) == "MatMul" and bias in constants:
                    weight = constants.get(fused[product].input[1])
                    if weight is not None and weight.ndim == 2 and constants[bias].shape == weight.shape[1:]:
                        matmul = fused.pop(product)
                        node = onnx.helper.make_node(LINEAR, [*matmul.input, bias], node.output, matmul.name)
        fused[next(filter(None, node.output))] = node
    return list(fused.values())
