"""Translates quantization. The products run in float, so int8 is only simulated."""

import onnx
import torch

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engines.pytorch.dtypes import torch_dtype
from lockstep_services.engines.pytorch.node import Node, Tensor, operator
from lockstep_services.engines.pytorch.operators.layers import per_channel
from lockstep_services.engines.pytorch.operators.windows import convolve


def _spread(node: Node, parameter: Tensor, x: Tensor) -> Tensor:
    """Returns a scale or a zero point in a shape that broadcasts along the node's axis."""
    block = node.attribute("block_size", 0)
    node.ignore("axis")
    if parameter.numel() == 1:
        return parameter.reshape(())
    axis = node.axis(x.ndim, 1)
    if block:
        return parameter.repeat_interleave(block, axis).narrow(axis, 0, x.shape[axis])
    return parameter.reshape(-1, *[1] * (x.ndim - axis - 1))


@operator("QuantizeLinear")
def _quantize(node: Node) -> Tensor:
    # It applies only to float8.
    node.ignore("saturate")
    x, declared = node[0], node.attribute("output_dtype") or onnx.TensorProto.UINT8
    dtype = node[2].dtype if node.has(2) else torch_dtype(declared)
    if dtype.is_floating_point:
        raise UnsupportedNode(f"codes of {dtype} are not implemented")
    codes = (x / _spread(node, node[1], x)).round().float()
    codes = codes + _spread(node, node[2].float(), x) if node.has(2) else codes
    return codes.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@operator("DequantizeLinear")
def _dequantize(node: Node) -> Tensor:
    x, scale, declared = node[0].float(), node[1], node.attribute("output_dtype")
    x = x - _spread(node, node[2].float(), x) if node.has(2) else x
    y, dtype = x * _spread(node, scale.float(), x), torch_dtype(declared) if declared else scale.dtype
    return y if y.dtype == dtype else y.to(dtype)


@operator("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node) -> tuple[Tensor, ...]:
    x = node[0]
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = torch.where(low == high, torch.ones_like(low), (high - low) / 255)
    zero = (-low / scale).clamp(0, 255).round()
    return ((x / scale).round() + zero).clamp(0, 255).to(torch.uint8), scale, zero.to(torch.uint8)


def _centred(node: Node, index: int, trailing_axes: int) -> Tensor:
    """Returns an operand less its zero point in float64, which is exact and much quicker than PyTorch's integers."""
    x, zero = node[index].double(), node.optional(index + 2)
    if zero is None:
        return x
    return x - (per_channel(zero, trailing_axes + 2) if zero.ndim == 1 and len(zero) > 1 else zero).double()


@operator("MatMulInteger")
def _integer_matmul(node: Node) -> Tensor:
    return torch.matmul(_centred(node, 0, 1), node.derived("weight", [1, 3], lambda: _centred(node, 1, 0))).int()


@operator("ConvInteger")
def _integer_conv(node: Node) -> Tensor:
    weight = node.derived("weight", [1, 3], lambda: _centred(node, 1, node[1].ndim - 1))
    return convolve(node, _centred(node, 0, 0), weight, None).int()
