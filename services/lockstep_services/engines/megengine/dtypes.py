"""Maps ONNX's dtypes to those that MegEngine has."""

from typing import Any

import numpy as np

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import UnsupportedNode

_INT32 = np.iinfo(np.int32)
_NATIVE_DTYPES = ("float32", "int32", "int16", "int8", "uint8", "bool")


def native_dtype(dtype: "np.dtype[Any]") -> str:
    if dtype.name == "int64":
        return "int32"
    if dtype.name not in _NATIVE_DTYPES:
        raise UnsupportedNode(f"MegEngine does not compute in {dtype.name} on the CPU")
    return dtype.name


def narrow(array: Array) -> Array:
    """Returns the array in a dtype that MegEngine has. MegEngine itself would wrap and round silently."""
    if array.dtype == np.int64 and array.size and (array.min() < _INT32.min or array.max() > _INT32.max):
        raise UnsupportedNode("it holds int64 values that do not fit in 32 bits, and MegEngine has no int64")
    if not array.size:
        raise UnsupportedNode("it is an empty tensor")
    return array.astype(native_dtype(array.dtype), order="C")
