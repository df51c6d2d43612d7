"""Puts the weights into the library's read-only data, where the kernels read them without a copy."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from lockstep_services.engines.tvm_lockstep.graph.views import Storage

SYMBOL = '@"\\01lockstep_weights"'
_ALIGNMENT = 64


def write_weights(storages: Iterable[Storage], path: Path) -> dict[Storage, int]:
    """Returns the byte at which each constant starts."""
    offsets = {}
    with path.open("wb") as file:
        for storage in dict.fromkeys(one for one in storages if one.values is not None):
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets[storage] = file.tell()
            np.asarray(storage.values, order="C").tofile(file)
    return offsets


def including(path: Path, triple: str) -> str:
    """Returns LLVM code that defines `SYMBOL` as a file's bytes."""
    # x86-64 puts this section after all others, so that large weights do not part the code from its other data.
    section = [".const", ".private_extern"] if "apple" in triple else ['.section .lrodata,"a"', ".hidden"]
    name = "".join(f"\\{byte:03o}" for byte in bytes(path))
    lines = [section[0], ".p2align 6", ".globl lockstep_weights", f"{section[1]} lockstep_weights", "lockstep_weights:"]
    escaped = (line.replace("\\", "\\5C").replace('"', "\\22") for line in (*lines, f'.incbin "{name}"'))
    return "".join(f'module asm "{line}"\n' for line in escaped)
