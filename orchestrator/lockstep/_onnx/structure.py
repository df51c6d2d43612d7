"""Reads an ONNX file without its large weights, which are stepped over and so never take memory."""

from collections.abc import Sequence
from typing import IO, Any

import onnx

from lockstep._base.limits import GRAPH_DEPTH

DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")
# A field up to this size is taken as it is.
_LARGE_BYTES = 1 << 16
_LISTS = [onnx.AttributeProto.DESCRIPTOR.fields_by_name[name].number for name in ("floats", "ints", "strings")]
_FIXED_BYTES = {1: 8, 5: 4}
# These are the tags of a model's graph, of a graph's initializer, and of a tensor's raw data.
_TO_WEIGHTS = (7 << 3 | 2, 5 << 3 | 2, 9 << 3 | 2)
# Engines map external data into memory, and read it in place.
_PAGE_BYTES = 4096
_CHUNK_BYTES = 1 << 22


class TooDeep(ValueError):
    pass


def _read_varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("a number has no end")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def skim(file: IO[bytes], end: int, message: Any = onnx.ModelProto.DESCRIPTOR, depth: int = 0) -> bytearray:
    """Returns the serialised message from here to `end`, without large weights. Raises ValueError if it is none."""
    if depth > 3 * GRAPH_DEPTH + 10:
        raise TooDeep
    kept = bytearray()
    while file.tell() < end:
        number, kind = divmod(tag := _read_varint(file), 8)
        # Such a list, as of a tree ensemble, has a field for each item.
        if message.name == "AttributeProto" and number in _LISTS:
            return kept + _varint(tag) + file.read(max(end - file.tell(), 0))
        if not number or kind not in (0, 2, *_FIXED_BYTES):
            raise ValueError("a field is of no known kind")
        value = _FIXED_BYTES.get(kind) or _read_varint(file)
        stop, field = file.tell() + (value if kind else 0), message.fields_by_number.get(number)
        if stop > end:
            raise ValueError("a field runs past the end")
        if kind != 2:
            kept += _varint(tag) + (file.read(value) if kind else _varint(value))
        elif value > _LARGE_BYTES and (not field or (message.name == "TensorProto" and field.name in DATA_FIELDS)):
            file.seek(stop)
        else:
            is_large = value > _LARGE_BYTES and field.message_type
            inner = skim(file, stop, field.message_type, depth + 1) if is_large else file.read(value)
            kept += _varint(tag) + _varint(len(inner))
            kept += inner
    return kept


def _moved(file: IO[bytes], size: int, data: IO[bytes], location: str) -> bytes:
    """Copies one tensor's bytes, and returns the fields that say where they are now."""
    data.write(bytes(-data.tell() % _PAGE_BYTES))
    place = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    for key, value in {"location": location, "offset": data.tell(), "length": size}.items():
        place.external_data.add(key=key, value=str(value))
    data.writelines(file.read(min(_CHUNK_BYTES, size - done)) for done in range(0, size, _CHUNK_BYTES))
    return place.SerializeToString()


def detach(file: IO[bytes], end: int, data: IO[bytes], location: str, tags: Sequence[int] = _TO_WEIGHTS) -> bytes:
    """Returns a model that `skim` accepts, with its large weights moved to `data`, whose name is `location`."""
    kept, place = bytearray(), b""
    while (start := file.tell()) < end:
        kind = (tag := _read_varint(file)) % 8
        value = _FIXED_BYTES.get(kind) or _read_varint(file)
        stop = file.tell() + (value if kind else 0)
        if tag != tags[0] or value <= _LARGE_BYTES:
            file.seek(start)
            kept += file.read(stop - start)
        elif tags[1:]:
            inner = detach(file, stop, data, location, tags[1:])
            kept += _varint(tag) + _varint(len(inner)) + inner
        else:
            place = _moved(file, value, data, location)
    # The place comes last, where it overrides the tensor's own word that its data is inside the file.
    return bytes(kept + place)
