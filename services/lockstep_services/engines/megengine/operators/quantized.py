"""Translates QuantizeLinear and DequantizeLinear. What lies between them runs in float, so int8 is only simulated."""

import numpy as np
import onnx

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engines.megengine.node import Node, Tensor, constant, operator
from lockstep_services.engines.megengine.operators.elementwise import elemwise, require_float, round_to_even


def _scale_and_zero_point(node: Node, rank: int) -> tuple[Tensor, Tensor]:
    """Returns the scale and the zero point, as floats that broadcast along the node's axis."""
    node.require("block_size", 0)
    axis, scale = node.attribute("axis", 1), require_float(node[1])
    shape = [-1 if index == axis % rank else 1 for index in range(rank)] if rank else [1]
    zero = node[2].astype("float32") if node.has(2) else constant(0, "float32")
    return scale.reshape(shape), zero.reshape(shape)


@operator("QuantizeLinear")
def _quantize(node: Node) -> Tensor:
    # It applies only to float8.
    node.ignore("saturate")
    x, declared = require_float(node[0]), node.attribute("output_dtype") or onnx.TensorProto.UINT8
    dtype = np.dtype(node[2].dtype if node.has(2) else onnx.helper.tensor_dtype_to_np_dtype(declared))
    if dtype.name not in ("uint8", "int8", "int16"):
        raise UnsupportedNode(f"MegEngine has no {dtype.name}")
    scale, zero = _scale_and_zero_point(node, x.ndim)
    low, high = (constant(end, "float32") for end in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    codes = elemwise("MIN", elemwise("MAX", round_to_even(x / scale) + zero, low), high)
    return codes.astype(dtype.name).reshape(x.shape)


@operator("DequantizeLinear")
def _dequantize(node: Node) -> Tensor:
    codes = node[0]
    scale, zero = _scale_and_zero_point(node, codes.ndim)
    return ((codes.astype("float32") - zero) * scale).reshape(codes.shape)
