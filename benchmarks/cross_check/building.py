"""Builds small ONNX models with seeded weights, and converts models to float16."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_OPSET = 17


class Builder:
    """Collects nodes. Each method returns the name of the tensor that it has added."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self._graph = onnx.GraphProto(name="graph")

    def input(self, name: str, shape: Sequence[int], kind: int = TensorProto.FLOAT) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, values: Any, dtype: type = np.float32) -> str:
        name = f"c{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def integers(self, values: Any) -> str:
        return self.constant(values, np.int64)

    def normal(self, shape: Sequence[int], deviation: float, mean: float = 0) -> str:
        return self.constant(self.random.normal(mean, deviation, shape))

    def node(self, operator: str, *inputs: str | float, **attributes: Any) -> str:
        """Adds a node with one output. A number among the inputs becomes a float32 constant."""
        name = f"{operator.lower()}{len(self._graph.node)}"
        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        self._graph.node.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def top_k(self, x: str, count: int) -> tuple[str, str]:
        """Returns the values and the indices."""
        values = self.node("TopK", x, self.integers([count]), axis=-1)
        self._graph.node[-1].output.append(f"{values}_indices")
        return values, f"{values}_indices"

    def reshape(self, x: str, *shape: int) -> str:
        return self.node("Reshape", x, self.integers(shape))

    def conv(self, x: str, before: int, after: int, size: int = 3, stride: int = 1, group: int = 1, **more: Any) -> str:
        shape = [after, before // group, size, size]
        weights, bias = self.normal(shape, math.sqrt(2 / math.prod(shape[1:]))), self.normal([after], 0.1)
        more = {"pads": [size // 2] * 4, **more}
        return self.node("Conv", x, weights, bias, kernel_shape=[size] * 2, strides=[stride] * 2, group=group, **more)

    def dense(self, x: str, before: int, after: int) -> str:
        product = self.node("MatMul", x, self.normal([before, after], before**-0.5))
        return self.node("Add", product, self.normal([after], 0.1))

    def norm(self, operator: str, x: str, width: int) -> str:
        """Adds a BatchNormalization, an InstanceNormalization or a LayerNormalization."""
        inputs = [self.normal([width], 0.1, 1), self.normal([width], 0.1)]
        if operator == "BatchNormalization":
            inputs += [self.normal([width], 0.1), self.constant(self.random.uniform(0.5, 1.5, width))]
        return self.node(operator, x, *inputs, epsilon=1e-5)

    def gelu(self, x: str) -> str:
        gate = self.node("Add", self.node("Erf", self.node("Div", x, math.sqrt(2))), 1)
        return self.node("Mul", self.node("Mul", x, gate), 0.5)

    def pixels(self, x: str) -> str:
        """Turns values from 0 to 1 into uint8."""
        rounded = self.node("Round", self.node("Mul", x, 255))
        return self.node("Cast", self.node("Clip", rounded, 0, 255), to=TensorProto.UINT8)

    def model(self, *outputs: str) -> onnx.ModelProto:
        model = helper.make_model(self._graph, ir_version=8, opset_imports=[helper.make_opsetid("", _OPSET)])
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
        declared = {value.name: value for value in inferred.value_info}
        model.graph.output.extend(declared[name] for name in outputs)
        onnx.checker.check_model(model)
        return model


def _narrow(tensor: TensorProto) -> None:
    if tensor.data_type == TensorProto.FLOAT:
        values, limits = numpy_helper.to_array(tensor), np.finfo(np.float16)
        # A mask value must stay finite, and an epsilon must stay above zero.
        sizes = np.clip(np.abs(values), float(limits.smallest_subnormal), float(limits.max))
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(np.sign(values) * sizes, np.float16), tensor.name))


def to_float16(original: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a model that has float16 for float32 throughout. The original has no subgraphs."""
    model = copy.deepcopy(original)
    graph = model.graph
    # Resize takes its scales in float32 alone.
    kept = {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}
    for tensor in graph.initializer:
        if tensor.name not in kept:
            _narrow(tensor)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t") and node.output[0] not in kept:
                _narrow(attribute.t)
            elif (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT):
                attribute.i = TensorProto.FLOAT16
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    return model
