"""Keeps large arrays in unnamed temporary files, so that only the part that is being read takes memory."""

import mmap
import tempfile
from collections.abc import Iterable
from typing import Any

LARGE_BYTES = 64 << 20
_ALIGNMENT = 64


class _FileMapping(mmap.mmap):
    """Marks a mapping that is shared with its file, so that dropping its pages loses nothing."""


def spill_each(parts: Iterable[Iterable[bytes | memoryview]]) -> list[memoryview]:
    """Writes each part's chunks to one temporary file, and returns a view of its memory mapping for each part."""
    places = []
    with tempfile.TemporaryFile() as file:
        for chunks in parts:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            start = file.tell()
            file.writelines(chunks)
            places.append(slice(start, file.tell()))
        file.flush()
        whole = memoryview(_FileMapping(file.fileno(), 0) if file.tell() else b"")
    return [whole[place] for place in places]


def spill(chunks: Iterable[bytes | memoryview]) -> memoryview:
    return spill_each([chunks])[0]


def forget(array: Any) -> None:
    """Gives back the memory that reading a spilled array, or a view of one, has taken."""
    while array is not None and not isinstance(array, _FileMapping):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    if array is not None:
        array.madvise(mmap.MADV_DONTNEED)
