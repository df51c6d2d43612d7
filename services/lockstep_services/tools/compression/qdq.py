"""Writes a simulation as a standard ONNX file, with QuantizeLinear and DequantizeLinear around float operators."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node

from lockstep_proto._tensors import Array
from lockstep_services.tools.compression.quant_params import Plan
from lockstep_services.tools.compression.simulation import Simulation


class _QdqWriter:
    """Collects the nodes and constants of the quantized graph."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self._made: set[str] = set()
        # This maps the output of each quantized MatMul to the scale of its integer sums.
        self._sum_scales: dict[str, Array] = {}

    def constant(self, name: str, value: Any, dtype: str) -> str:
        self.constants[name] = onnx.numpy_helper.from_array(np.asarray(value, dtype), name)
        return name

    def add(self, op_type: str, inputs: list[str], *outputs: str, **attributes: Any) -> str:
        """Adds a node only once, however many layers read its result."""
        if outputs[0] not in self._made:
            self._made.add(outputs[0])
            self.nodes.append(make_node(op_type, inputs, outputs, f"{outputs[0]}/{op_type}", **attributes))
        return outputs[0]

    def rounded(self, name: str) -> str:
        params, source = self._plan.params(name), name
        steps = [
            self.constant(f"{name}/scale", params.scale, "float32"),
            self.constant(f"{name}/zero", params.zero, "u1"),
        ]

        def through_codes(floats: str, stem: str) -> str:
            codes = self.add("QuantizeLinear", [floats, *steps], f"{stem}/codes")
            return self.add("DequantizeLinear", [codes, *steps], f"{stem}/rounded")

        if params.top < 255:
            # A convolution that is followed by anything but QuantizeLinear would run in float.
            source = through_codes(name, f"{name}/wide") if name in self._plan.rounded else name
            highest = self.constant(f"{name}/highest", (params.top - params.zero) * params.scale, "float32")
            source = self.add("Min", [source, highest], f"{name}/clipped")
        return through_codes(source, name)

    def _dequantized(self, name: str, codes: Array, scales: Array, axis: int) -> str:
        along = {} if self._plan.weight_scale == "per_tensor" else {"axis": axis}
        scales = scales if along else scales[0]
        parts = {"codes": codes, "scale": scales, "zero": np.zeros(scales.shape, codes.dtype)}
        inputs = [self.constant(f"{name}/{part}", array, array.dtype.name) for part, array in parts.items()]
        return self.add("DequantizeLinear", inputs, name, **along)

    def layer(self, node: onnx.NodeProto, product: Any, source: str) -> None:
        """Adds a convolution or dense layer. `node` reads `source` in the float graph."""
        plan, axis, own = self._plan, product.layer.axis, node.output[0]
        weight, bias = (None if x is None else x.detach().cpu().numpy() for x in (product.weight, product.bias))
        assert weight is not None
        if product.layer.position not in plan.layers:
            arrays = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
            node.input[1:] = [self.constant(f"{own}/{name}", array, "float32") for name, array in arrays.items()]
            self.nodes.append(node)
            return
        scales = plan.weight_scales(product.weight, product.bias, axis, source).cpu().numpy()
        steps = np.rint(weight / scales.reshape([-1 if index == axis else 1 for index in range(weight.ndim)]))
        codes = steps.clip(-plan.largest_weight, plan.largest_weight).astype(np.int8)
        if plan.ranges is None:
            self._dynamic(source, own, codes if axis else codes.T, scales, bias)
            return
        node.input[:] = [self.rounded(source), self._dequantized(f"{own}/weight", codes, scales, axis)]
        of_sums = scales * np.float32(plan.params(source).scale)
        if bias is not None:
            node.input.append(self._bias(f"{own}/bias", bias, of_sums))
        elif node.op_type == "MatMul":
            self._sum_scales[own] = of_sums
        self.nodes.append(node)

    def _bias(self, name: str, values: Array, scales: Array) -> str:
        return self._dequantized(name, np.rint(values / scales).astype(np.int32), scales, 0)

    def other(self, node: onnx.NodeProto, floats: Mapping[str, onnx.TensorProto]) -> None:
        """Adds any other node, and quantizes a bias that follows a quantized MatMul.

        ONNX Runtime joins a MatMul to a float bias that follows it, and then finds no integer kernel for the two.
        """
        for index, name in enumerate(node.input) if node.op_type == "Add" else ():
            scales = self._sum_scales.get(node.input[1 - index])
            if scales is not None and name in floats and tuple(floats[name].dims) == scales.shape:
                values = onnx.numpy_helper.to_array(floats[name])
                if (np.abs(values) < scales * 2.0**30).all():
                    node.input[index] = self._bias(f"{node.output[0]}/bias", values, scales)
        self.nodes.append(node)

    def _dynamic(self, source: str, own: str, codes: Array, scales: Array, bias: Array | None) -> None:
        """Adds a dynamically quantized layer.

        QDQ has no form for it, and ONNX Runtime fuses this one into a single kernel.
        """
        x, x_scale, x_zero = (f"{source}/{part}" for part in ("codes", "scale", "zero"))
        self.add("DynamicQuantizeLinear", [source], x, x_scale, x_zero)
        weight, zero = self.constant(f"{own}/weight", codes, "int8"), self.constant(f"{own}/weight/zero", 0, "int8")
        sums = self.add("MatMulInteger", [x, weight, x_zero, zero], f"{own}/sums")
        floats = self.add("Cast", [sums], f"{own}/floats", to=onnx.TensorProto.FLOAT)
        scale = self.add("Mul", [x_scale, self.constant(f"{own}/weight/scale", scales, "float32")], f"{own}/scales")
        scaled = self.add("Mul", [floats, scale], own if bias is None else f"{own}/scaled")
        if bias is not None:
            self.add("Add", [scaled, self.constant(f"{own}/bias", bias, "float32")], own)


def _names_read(node: onnx.NodeProto) -> set[str]:
    inner = (one for attribute in node.attribute for one in attribute.g.node)
    return {*node.input}.union(*map(_names_read, inner))


def to_onnx(simulation: Simulation) -> onnx.ModelProto:
    """Returns the quantized model, with the weights as they are after any training."""
    plan, model = simulation.quantization.plan, copy.deepcopy(simulation.onnx)
    assert plan
    writer, products = _QdqWriter(plan), {product.layer.position: product for product in simulation.products()}
    floats = {tensor.name: tensor for tensor in simulation.onnx.graph.initializer}
    for position, original in enumerate(simulation.onnx.graph.node):
        node = copy.deepcopy(original)
        node.input[:] = [writer.rounded(name) if name in plan.rounded else name for name in node.input]
        if position in products:
            writer.layer(node, products[position], original.input[0])
        elif position in plan.layers:  # This is one of attention's products.
            node.input[:] = map(writer.rounded, original.input)
            writer.nodes.append(node)
        else:
            writer.other(node, floats)
    graph = model.graph
    replaced = {name for node in graph.node for name in node.input if name in floats}
    replaced -= {name for node in writer.nodes for name in _names_read(node)} | {value.name for value in graph.output}
    kept = [tensor for tensor in simulation.onnx.graph.initializer if tensor.name not in replaced]
    described = [value for value in simulation.onnx.graph.value_info if value.name not in replaced]
    for field in ("node", "initializer", "value_info"):
        graph.ClearField(field)
    graph.node.extend(writer.nodes)
    graph.initializer.extend([*kept, *writer.constants.values()])
    graph.value_info.extend(described)
    return model
