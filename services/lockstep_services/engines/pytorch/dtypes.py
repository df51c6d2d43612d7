"""Maps ONNX's dtypes and constants to PyTorch's."""

from typing import Any

import numpy as np
import onnx
import torch

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import UnsupportedNode

_SHARED = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64",
)  # fmt: skip


def has_dtype(name: str) -> bool:
    return name in _SHARED and hasattr(torch, name)


def _named(name: str) -> Any:
    if not has_dtype(name):
        raise UnsupportedNode(f"PyTorch does not compute in {'strings' if name == 'object' else name}")
    return getattr(torch, name)


def torch_dtype(element_type: int) -> Any:
    return _named(onnx.helper.tensor_dtype_to_np_dtype(element_type).name)


def element_type(tensor: Any) -> int:
    name = str(tensor.dtype).removeprefix("torch.")
    return onnx.TensorProto.BFLOAT16 if name == "bfloat16" else onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name))


def from_array(array: Array) -> Any:
    dtype = _named(array.dtype.name)
    return torch.tensor(array.astype(np.float32) if dtype == torch.bfloat16 else array, dtype=dtype)
