"""Adds four products of an unsigned and a signed byte to an int32, with the CPU's own instructions.

Each method is a TVM operator that schedules treat like any scalar one. It becomes an instruction once it is a vector.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import tvm
from tvm import te, tirx

from lockstep_services.engines.tvm.vector_math import Expr

# `pairs` adds two products in 16 bits, which saturates unless the weights are small. `singles` never does.
Method = Literal["vnni", "pairs", "singles"]

# This is a value of TVM's CallEffectKind.
_PURE = 1
# These are keyed by the number of int32 lanes.
_VNNI = {4: "avx512.vpdpbusd.128", 8: "avx512.vpdpbusd.256", 16: "avx512.vpdpbusd.512"}
_BYTE_PAIRS = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_SHORT_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def _instruction(name: str, dtype: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.x86.{name}", *operands)


def _lower(method: Method, call: Expr) -> Expr:
    total, (unsigned, signed) = call.args[0], call.args[1].args
    dtype = str(getattr(call, "ty", None) or call.dtype)
    lanes = int("".join(filter(str.isdigit, dtype.partition("32")[2])) or 1)
    if lanes not in _VNNI:
        return total + sum(((unsigned >> shift) & 255) * ((signed << (24 - shift)) >> 24) for shift in (0, 8, 16, 24))

    def as_bytes(words: Expr) -> Expr:
        return tirx.reinterpret(f"int8x{4 * lanes}", words)

    def in_pairs(words: Expr) -> Expr:
        shorts = _instruction(_BYTE_PAIRS[lanes], f"int16x{2 * lanes}", as_bytes(words), as_bytes(signed))
        return _instruction(
            _SHORT_PAIRS[lanes], f"int32x{lanes}", shorts, tirx.Broadcast(tirx.const(1, "int16"), 2 * lanes)
        )

    if method == "vnni":
        # LLVM took these operands as words until its release 22.
        typed = as_bytes if tvm.target.codegen.llvm_version_major() >= 22 else lambda words: words
        return _instruction(_VNNI[lanes], f"int32x{lanes}", total, typed(unsigned), typed(signed))
    if method == "pairs":
        return total + in_pairs(unsigned)
    return total + in_pairs(unsigned & 0x00FF00FF) + in_pairs(unsigned & ~0x00FF00FF)


@functools.cache
def _operator(name: str, lower: Callable[[Expr], Expr] | None = None) -> Any:
    attributes = {"TVectorizable": True, "TCallEffectKind": _PURE, **({"llvm.FLowerIntrinsic": lower} if lower else {})}
    for key, value in attributes.items():
        tvm.ir.register_op_attr(f"tirx.lockstep_{name}", key, value)
    return tvm.ir.Op.get(f"tirx.lockstep_{name}")


_LOWERINGS = {method: functools.partial(_lower, method) for method in ("vnni", "pairs", "singles")}


def sum_of_products(method: Method, unsigned: Expr, signed: Expr, axes: list[Any]) -> Expr:
    """Returns the reduction of two int32 operands that hold four bytes each.

    A reduction takes one term, so the two are wrapped in one call.
    """
    step = _operator(method, _LOWERINGS[method])
    reducer = te.comm_reducer(
        lambda total, both: tirx.call_intrin("int32", step, total, both), lambda _: tirx.const(0, "int32")
    )
    return reducer(tirx.call_intrin("int32", _operator("both"), unsigned, signed), axes)
