"""Adds four products of an unsigned and a signed byte to an int32, with the CPU's own instructions."""

import numpy as np
import tvm
from tvm import tirx

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.kernels.code import Vector

# These are keyed by the number of int32 lanes.
_VNNI = {4: "avx512.vpdpbusd.128", 8: "avx512.vpdpbusd.256", 16: "avx512.vpdpbusd.512"}
_BYTE_PAIRS = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_SHORT_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
# Two weights whose sizes add up to no more than this cannot overflow 16 bits, whatever bytes they meet.
_SAFE_PAIR = 128


def in_words(weights: Array, run: int) -> Array:
    """Packs int8 [..., depth, columns] into words of four steps of the depth. Each run is filled up with zeros."""
    *batch, _, columns = weights.shape
    padded = np.pad(weights.reshape(-1, run, columns), [(0, 0), (0, -run % 4), (0, 0)])
    return np.ascontiguousarray(padded.reshape(-1, 4, columns).swapaxes(1, 2)).view("<i4").reshape(*batch, -1, columns)


def method_for(cpu: Cpu, words: Array) -> str:
    """`pairs` adds two products in 16 bits, which saturates unless the weights are small. `singles` never does."""
    if cpu.byte_products == "vnni":
        return "vnni"
    sizes = np.abs(words.view(np.int8).astype(np.int16)).reshape(-1, 2)
    return "pairs" if (sizes[:, 0] + sizes[:, 1]).max() <= _SAFE_PAIR else "singles"


def add_products(method: str, total: Vector, unsigned: Vector, signed: Vector) -> Vector:
    lanes = total.lanes

    def instruction(name: str, dtype: str, *operands: object) -> object:
        return tirx.call_llvm_pure_intrin(dtype, f"llvm.x86.{name}", *operands)

    def as_bytes(words: Vector) -> Vector:
        return words.bits_as("int8", 4 * lanes)

    def in_pairs(words: Vector) -> Vector:
        shorts = instruction(_BYTE_PAIRS[lanes], f"int16x{2 * lanes}", as_bytes(words).expr, as_bytes(signed).expr)
        ones = total.code.constant(1, 2 * lanes, "int16")
        return total.made(instruction(_SHORT_PAIRS[lanes], f"int32x{lanes}", shorts, ones.expr))

    if method == "vnni":
        # LLVM took these operands as words until its release 22.
        typed = (
            map(as_bytes, (unsigned, signed)) if tvm.target.codegen.llvm_version_major() >= 22 else (unsigned, signed)
        )
        return total.made(instruction(_VNNI[lanes], f"int32x{lanes}", total.expr, *(one.expr for one in typed)))
    if method == "pairs":
        return total + in_pairs(unsigned)
    return total + in_pairs(unsigned & 0x00FF00FF) + in_pairs(unsigned & ~0x00FF00FF)
