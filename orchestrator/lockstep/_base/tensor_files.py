"""Reads and writes inputs and outputs in `.npz` files."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from lockstep._base.errors import UsageError
from lockstep._base.files import first_bytes
from lockstep._base.limits import check_tensor
from lockstep_proto._tensors import DTYPES, TEXT, Array, spilled


def plain_array(array: Array, where: str) -> Array:
    """Returns the array in this machine's byte order, and moves it to disk if it is large."""
    if array.dtype.kind in "SU" or (array.dtype.name == TEXT and all(isinstance(one, str) for one in array.flat)):
        try:
            return (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array).astype(TEXT)
        except UnicodeDecodeError:
            raise UsageError(f"{where} holds bytes that are not UTF-8") from None
    if array.dtype.name not in DTYPES:
        kind = "mixed values" if array.dtype.kind == "O" else array.dtype
        raise UsageError(f"{where} holds {kind}, not numbers, booleans or text")
    return spilled(array.astype(array.dtype.name, copy=False))


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, "np.dtype[Any]"]:
    """Returns an .npy file's shape, whether it is column-major, and its dtype. Raises ValueError."""
    formats = np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    return read(file)


def read_array(file: IO[bytes], where: str) -> Array:
    """Reads an .npy file, and checks its size before anything is allocated."""
    shape, _, dtype = read_header(file)
    check_tensor(where, shape, dtype.itemsize)
    file.seek(0)
    return plain_array(np.lib.format.read_array(file, allow_pickle=False), where)


def read_npz(path: Path, flag: str) -> dict[str, Array]:
    first_bytes(path, flag)
    try:
        if not zipfile.is_zipfile(path):
            raise UsageError(f"{flag} {path} is no .npz file, or is truncated: save one with numpy.savez")
        with zipfile.ZipFile(path) as archive:
            arrays = {}
            for member in archive.namelist():
                with archive.open(member) as file:
                    name = member.removesuffix(".npy")
                    arrays[name] = read_array(file, f"{flag} {path}: {name!r}")
    except OSError as error:
        raise UsageError(f"{flag} {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{flag} {path} is damaged, or holds more than plain arrays: {error}") from error
    return arrays


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an .npz file without numpy.savez, which takes an array named `file` for its own argument."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(
                    member, array.astype(str) if array.dtype.name == TEXT else array, allow_pickle=False
                )
