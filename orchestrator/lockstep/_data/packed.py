"""Reads data sets in one file: IDX, CIFAR batches, RecordIO, and the rows of arrays. All but pickles are streamed."""

import contextlib
import io
import math
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from lockstep._base.errors import UsageError
from lockstep._base.files import exactly, naming_damage, reading
from lockstep._base.limits import check_tensor
from lockstep._base.tensor_files import plain_array, read_header
from lockstep._data.pickles import read_pickle
from lockstep_proto._tensors import Array

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_RECORD_MAGIC = struct.pack("<I", 0xCED7230A)
_CIFAR_SHAPE = (3, 32, 32)
_CIFAR_BYTES = math.prod(_CIFAR_SHAPE)


def packing_of(path: Path) -> str | None:
    with reading(path) as file:
        head = file.read(4)
    if len(head) == 4 and head[:2] == b"\0\0" and head[2] in _IDX_TYPES and 0 < head[3] <= 4 and path.suffix != ".bin":
        return "idx"
    if head == _RECORD_MAGIC or path.suffix.lower() == ".rec":
        return "rec"
    return "cifar" if head[:1] == b"\x80" or path.suffix.lower() == ".bin" else None


class Rows:
    """Reads an array in a file one row at a time."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], dtype: "np.dtype[Any]", where: str) -> None:
        plain_array(np.zeros(0, dtype), where)
        check_tensor(f"{where}: a row", shape[1:], dtype.itemsize)
        self._file, self._where, self.shape, self.dtype = file, where, shape, dtype

    def __iter__(self) -> Iterator[Array]:
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        for _ in range(self.shape[0] if self.shape else 0):
            with naming_damage(self._where):
                data = exactly(self._file, size)
            yield np.frombuffer(data, self.dtype).reshape(self.shape[1:]).astype(self.dtype.name)


@contextlib.contextmanager
def idx_rows(path: Path) -> Iterator[Rows]:
    with reading(path) as file:
        _, _, kind, rank = exactly(file, 4)
        yield Rows(file, struct.unpack(f">{rank}I", exactly(file, 4 * rank)), np.dtype(_IDX_TYPES[kind]), str(path))


def _npy_rows(file: IO[bytes], where: str) -> Rows:
    try:
        shape, is_fortran, dtype = read_header(file)
    except ValueError as error:
        raise UsageError(f"{where} is no NumPy array: {error}") from error
    if is_fortran and not dtype.hasobject:  # Its rows are scattered, so it is read whole.
        check_tensor(where, shape, dtype.itemsize)
        whole = np.frombuffer(exactly(file, math.prod(shape) * dtype.itemsize), dtype).reshape(shape, order="F")
        file = io.BytesIO(whole.tobytes())
    return Rows(file, shape, dtype, where)


@contextlib.contextmanager
def array_rows(path: Path) -> Iterator[dict[str, Rows]]:
    """Yields the arrays of a NumPy file by name. A bare array's name is empty."""
    with reading(path) as file, contextlib.ExitStack() as stack:
        if path.suffix.lower() == ".npy":
            yield {"": _npy_rows(file, str(path))}
            return
        archive = stack.enter_context(zipfile.ZipFile(file))
        members = {name.removesuffix(".npy"): stack.enter_context(archive.open(name)) for name in archive.namelist()}
        yield {name: _npy_rows(member, f"{path}: {name!r}") for name, member in members.items()}


def cifar_images(path: Path) -> Iterator[tuple[Array, int]]:
    """Yields each image as height, width and colour, with its label. For CIFAR-100 that is the fine one."""
    if path.suffix.lower() != ".bin":
        batch = read_pickle(path)
        data = batch.get("data") if isinstance(batch, dict) else None
        labels = batch.get("labels", batch.get("fine_labels")) if isinstance(batch, dict) else None
        if not isinstance(data, np.ndarray) or labels is None or data.shape != (len(labels), _CIFAR_BYTES):
            raise UsageError(f"{path} is no CIFAR batch, which holds `data` with 3,072 bytes for each of its `labels`")
        yield from ((row.reshape(_CIFAR_SHAPE).transpose(1, 2, 0), int(n)) for row, n in zip(data, labels, strict=True))
        return
    size = path.stat().st_size
    if not (label_bytes := next((count for count in (1, 2) if size % (count + _CIFAR_BYTES) == 0), 0)):
        raise UsageError(f"{path} is no CIFAR batch, or is truncated: its {size} bytes are no whole number of images")
    with reading(path) as file:
        while record := file.read(label_bytes + _CIFAR_BYTES):
            pixels = np.frombuffer(record, np.uint8, offset=label_bytes)
            yield pixels.reshape(_CIFAR_SHAPE).transpose(1, 2, 0), record[label_bytes - 1]


def record_images(path: Path) -> Iterator[tuple[bytes, float]]:
    """Yields each encoded image with its first label, from MXNet's RecordIO as im2rec writes it."""
    with reading(path) as file:
        parts = []
        while magic := file.read(4):
            if magic != _RECORD_MAGIC:
                raise UsageError(f"{path} is no RecordIO file, or is damaged at byte {file.tell() - len(magic)}")
            continuation, length = divmod(struct.unpack("<I", exactly(file, 4))[0], 1 << 29)
            parts.append(exactly(file, length))
            file.read(-length % 4)
            # A record is split wherever its data holds the magic number: 1 starts it, 2 goes on, and 3 ends it.
            if continuation in (0, 3):
                record, parts = _RECORD_MAGIC.join(parts), []
                try:
                    more, label = struct.unpack_from("<If", record)
                    yield record[24 + 4 * more :], struct.unpack_from("<f", record, 24)[0] if more else label
                except struct.error:
                    raise UsageError(f"{path} holds records that are no images") from None
