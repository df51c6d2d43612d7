"""Turns an ONNX graph into a module that can be trained, and that rounds as its quantized form will."""

import copy
import math
from collections.abc import Callable
from typing import Any

import onnx
import torch
from torch.nn import functional

from lockstep_services.engine_api.onnx_models import attributes_of
from lockstep_services.engines.pytorch.importer import ImportedModel
from lockstep_services.tools.compression.layers import Layer, find_attention, find_layers, shared_quantized_tensors
from lockstep_services.tools.compression.measures import in_chunks
from lockstep_services.tools.compression.quant_params import Plan, QuantParams
from lockstep_services.tools.compression.rows import Tensors


class _QuantizationState:
    """Holds the settings that all modules of a simulation share."""

    plan: Plan | None = None
    # This is called with each tensor that might be quantized.
    observe: Callable[[str, Any], None] | None = None
    observes_attention = False


class _FakeQuantize(torch.nn.Module):
    """Rounds one tensor if the plan quantizes it."""

    def __init__(self, tensor: str, quantization: _QuantizationState) -> None:
        super().__init__()
        self._tensor, self._quantization = tensor, quantization

    def forward(self, x: Any) -> Any:
        plan, observe = self._quantization.plan, self._quantization.observe
        if observe:
            observe(self._tensor, x)
        return plan.params(self._tensor).rounded(x) if plan and self._tensor in plan.rounded else x


class _AttentionOperand(torch.nn.Module):
    """Rounds one operand of one of attention's products, if the plan quantizes that product."""

    def __init__(self, tensor: str, position: int, quantization: _QuantizationState) -> None:
        super().__init__()
        self._tensor, self._position, self._quantization = tensor, position, quantization

    def forward(self, x: Any) -> Any:
        plan, observe = self._quantization.plan, self._quantization.observe
        if observe and self._quantization.observes_attention:
            observe(self._tensor, x)
        return plan.params(self._tensor).rounded(x) if plan and self._position in plan.layers else x


class _QuantizableLayer(torch.nn.Module):
    """Computes a convolution or dense layer, with rounded operands if the plan quantizes it."""

    def __init__(self, layer: Layer, node: onnx.NodeProto, arrays: list[Any], quantization: _QuantizationState) -> None:
        super().__init__()
        self.layer, self._input, self._attributes = layer, node.input[0], attributes_of(node)
        self.weight, *bias = (torch.nn.Parameter(torch.tensor(array)) for array in arrays)
        self.bias = next(iter(bias), None)
        self._quantization = quantization

    def forward(self, x: Any) -> Any:
        plan, observe, weight, axis = self._quantization.plan, self._quantization.observe, self.weight, self.layer.axis
        if observe and self.layer.kind == "dense":
            observe(self._input, x)
        if plan and self.layer.position in plan.layers:
            if plan.ranges is None:
                low, high = map(float, x.detach().aminmax())
                x = QuantParams.between(low, high, plan.activation_bits).rounded(x)
            elif self._input not in plan.rounded:
                x = plan.params(self._input).rounded(x)
            scales, top = plan.weight_scales(weight, self.bias, axis, self._input), plan.largest_weight
            weight = torch.fake_quantize_per_channel_affine(weight, scales, scales.int() * 0, axis, -top, top)
        if self.layer.kind == "conv":
            return self._convolve(x, weight)
        return functional.linear(x, weight.T if axis else weight, self.bias)

    def _convolve(self, x: Any, weight: Any) -> Any:
        rank, given = x.ndim - 2, self._attributes
        strides, dilations = given.get("strides", [1] * rank), given.get("dilations", [1] * rank)
        pads = given.get("pads", [0] * 2 * rank)
        if (automatic := given.get("auto_pad", "")).startswith("SAME"):
            sizes = zip(x.shape[2:], weight.shape[2:], strides, dilations, strict=True)
            totals = [max((math.ceil(n / s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in sizes]
            before = [(total + 1) // 2 if automatic == "SAME_LOWER" else total // 2 for total in totals]
            pads = before + [total - first for total, first in zip(totals, before, strict=True)]
        if pads[:rank] != pads[rank:]:
            x = functional.pad(x, [pad for axis in reversed(range(rank)) for pad in pads[axis::rank]])
            pads = [0] * rank
        convolve = getattr(functional, f"conv{rank}d")
        return convolve(x, weight, self.bias, strides, pads[:rank], dilations, given.get("group", 1))


def fixed_batch(graph: onnx.GraphProto) -> int | None:
    weights = {tensor.name for tensor in graph.initializer}
    shapes = [value.type.tensor_type.shape.dim for value in graph.input if value.name not in weights]
    return next((dims[0].dim_value for dims in shapes if dims and dims[0].dim_value > 0), None)


def _placeholder(source: str, result: str) -> onnx.NodeProto:
    """Returns a node that a module runs in place of. Any operator with one input would do."""
    return onnx.helper.make_node("Neg", [source], [result])


class Simulation(torch.nn.Module):
    """Simulates a quantized model in float. Its parameters are the weights and biases of the layers."""

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__()
        self.onnx, self.layers, self.quantization = model, find_layers(model.graph), _QuantizationState()
        self._batch, self.attention = fixed_batch(model.graph), find_attention(model.graph)
        tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        by_position = {layer.position: layer for layer in self.layers}
        renamed = {name: f"{name}/rounded" for name in shared_quantized_tensors(model.graph, self.layers, self.layers)}
        modules: dict[str, Any] = {new: _FakeQuantize(name, self.quantization) for name, new in renamed.items()}
        nodes = [_placeholder(value.name, renamed[value.name]) for value in model.graph.input if value.name in renamed]
        for position, node in enumerate(model.graph.node):
            inputs = [renamed.get(name, name) for name in node.input]
            for index, name in enumerate(node.input) if any(x.position == position for x in self.attention) else ():
                modules[operand := f"{node.output[0]}/operand{index}"] = _AttentionOperand(
                    name, position, self.quantization
                )
                nodes.append(_placeholder(inputs[index], operand))
                inputs[index] = operand
            if layer := by_position.get(position):
                arrays = [onnx.numpy_helper.to_array(tensors[name]) for name in node.input[1:] if name]
                modules[node.output[0]] = _QuantizableLayer(layer, node, arrays, self.quantization)
                nodes.append(_placeholder(inputs[0], node.output[0]))
            else:
                nodes.append(copy.deepcopy(node))
                nodes[-1].input[:] = inputs
            nodes += [_placeholder(name, renamed[name]) for name in node.output if name in renamed]
        only_in_layers = {name for at in by_position for name in model.graph.node[at].input[1:]}
        only_in_layers -= {name for node in nodes for name in node.input}
        kept = [tensor for name, tensor in tensors.items() if name not in only_in_layers]
        graph = onnx.helper.make_graph(nodes, "simulation", model.graph.input, model.graph.output, kept)
        self._imported = ImportedModel(onnx.helper.make_model(graph, opset_imports=model.opset_import), modules)
        self._products = torch.nn.ModuleList(one for one in modules.values() if isinstance(one, _QuantizableLayer))

    def products(self) -> list[Any]:
        return list(self._products)

    def forward(self, *tensors: Any) -> Tensors:
        return in_chunks(self._run, tensors, self._batch)

    def _run(self, *tensors: Any) -> Tensors:
        outputs = self._imported(*tensors)
        return tuple(outputs) if len(self.onnx.graph.output) > 1 else (outputs,)
