"""Multiplies words of several small numbers, and adds the products to a sum, with the CPU's own instructions."""

from string import Template

import numpy as np
import tvm
from tvm import tirx

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm_lockstep.kernels.vectors import Vector

# These are keyed by the type of the left operand, which holds codes, or the bits of bfloat16 if it is uint16.
IN_A_WORD = {"float32": 1, "uint8": 4, "int16": 2, "uint16": 2}
_WEIGHT_TYPES = {"uint8": "int8", "int16": "<i2", "uint16": "<u2"}
# This is keyed by the number of int32 lanes.
_SHORT_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
# TVM cannot give LLVM a vector of bfloat16, so the instruction is wrapped in LLVM's own language.
_BFLOAT_PAIRS = Template("""
define linkonce_odr <$lanes x float> @bfloat_pairs$lanes(<$lanes x float> %sums, <$lanes x i32> %a, <$lanes x i32> %b) {
  %x = bitcast <$lanes x i32> %a to <$halves x bfloat>
  %y = bitcast <$lanes x i32> %b to <$halves x bfloat>
  %result = call <$lanes x float> @llvm.x86.avx512bf16.dpbf16ps.$bits(
    <$lanes x float> %sums, <$halves x bfloat> %x, <$halves x bfloat> %y)
  ret <$lanes x float> %result
}
declare <$lanes x float> @llvm.x86.avx512bf16.dpbf16ps.$bits(<$lanes x float>, <$halves x bfloat>, <$halves x bfloat>)
""")


def _bfloat_bits(values: Array) -> Array:
    """Rounds to the nearest bfloat16, and a tie to the even one."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def to_bfloat(x: Vector) -> Vector:
    """Does that in a kernel. The bits come as a number, as the codes of a quantized tensor do."""
    bits = x.bits_as("int32")
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) & 0xFFFF
    return rounded.unless(x.differs(x), 0x7FC0).cast("float32")


def in_words(weights: Array, run: int, left: str) -> Array:
    """Packs [..., depth, columns] into words of several steps of the depth. Each run is filled up with zeros."""
    (*batch, _, columns), count = weights.shape, IN_A_WORD[left]
    narrow = (_bfloat_bits(weights) if left == "uint16" else weights).astype(_WEIGHT_TYPES[left])
    padded = np.pad(narrow.reshape(-1, run, columns), [(0, 0), (0, -run % count), (0, 0)])
    words = np.ascontiguousarray(padded.reshape(-1, count, columns).swapaxes(1, 2))
    return words.view("<i4").reshape(*batch, -1, columns)


def add_products(left: str, total: Vector, factors: Vector, weights: Vector) -> Vector:
    """Sums of integers are exact. x86's older instruction for bytes saturates, so codes are 16 bits without VNNI."""
    lanes = total.lanes

    def instruction(name: str, kind: str, count: int, *first: Vector) -> Vector:
        operands = (*first, *(one.bits_as(kind, count * lanes) for one in (factors, weights)))
        call = tirx.call_llvm_pure_intrin(f"{total.kind}x{lanes}", f"llvm.x86.{name}", *(x.expr for x in operands))
        return total.made(call)

    if left == "int16":
        return total + instruction(_SHORT_PAIRS[lanes], "int16", 2)
    if left == "uint16":
        total.code.imports[_BFLOAT_PAIRS.substitute(lanes=lanes, halves=2 * lanes, bits=32 * lanes)] = None
        operands = (one.expr for one in (total, factors, weights))
        return total.made(tirx.call_pure_extern(f"float32x{lanes}", f"bfloat_pairs{lanes}", *operands))
    # LLVM took these operands as words until its release 22.
    kind, count = ("int8", 4) if tvm.target.codegen.llvm_version_major() >= 22 else ("int32", 1)
    return instruction(f"avx512.vpdpbusd.{32 * lanes}", kind, count, total)
