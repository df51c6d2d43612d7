"""Reads pickles of NumPy arrays without calling anything that the file names."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from lockstep._base.errors import UsageError
from lockstep._base.files import reading
from lockstep_proto._tensors import DTYPES, Array


def _text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value


class _Dtype:
    """Stands in for a dtype, as `_Array` does for an array: NumPy's own can be made to read memory not theirs."""

    def __init__(self, code: str | bytes, *_: object) -> None:
        self.dtype = np.dtype(_text(code))
        if self.dtype.name not in DTYPES:
            raise pickle.UnpicklingError(f"an array of {self.dtype.name}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(">" if _text(state[1]) == ">" else "<")


def _from_buffer(data: bytes, kind: _Dtype, shape: tuple[int, ...], order: Any = "C") -> Array:
    return np.frombuffer(data, kind.dtype).reshape(shape, order=order).astype(kind.dtype.name, order="C")


class _Array:
    def __init__(self, *_: object) -> None:
        self.array: Array | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, kind, is_fortran, data = state[-4:]
        self.array = _from_buffer(data, kind, shape, "F" if is_fortran else "C")


_STAND_INS = {"dtype": _Dtype, "ndarray": _Array, "_reconstruct": _Array, "_frombuffer": _from_buffer}
_OTHERS = {("collections", "OrderedDict"): OrderedDict, ("_codecs", "encode"): lambda text, _: text.encode("latin-1")}


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = _STAND_INS.get(name) if module.partition(".")[0] == "numpy" else _OTHERS.get((module, name))
        if not found:
            raise pickle.UnpicklingError(f"{module}.{name}")
        return found


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {_text(key): _plain(part) for key, part in value.items()}
    return value.array if isinstance(value, _Array) else value


def read_pickle(path: Path) -> Any:
    with reading(path) as file:
        try:
            return _plain(_Reader(file, encoding="bytes").load())
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise UsageError(f"{path} is damaged, or holds more than NumPy arrays and dicts: {error}") from error
