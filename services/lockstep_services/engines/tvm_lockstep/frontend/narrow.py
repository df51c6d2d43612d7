"""Imports weights of 4 and 8 bits that meet float activations: `MatMulNBits`, and `DequantizeLinear` of a constant."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, te

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm_lockstep.compat import constant_value, dtype_of, known_shape
from lockstep_services.engines.tvm_lockstep.frontend.deferred import Deferred
from lockstep_services.engines.tvm_lockstep.kernels.indices import Expr

FUNCTION = "narrow_matmul"
# A word holds this many codes of 8 bits, and must lie within one block.
_SMALLEST_BLOCK = 4


@dataclass(frozen=True)
class Dequantized(Deferred):
    """Stands for (codes - zeros) × scales. The last two have one entry for each block along the axis."""

    codes: Array
    scales: Array
    zeros: Array
    axis: int
    block: int

    def _spread(self, blocks: Array, block: int = 1) -> Array:
        """Gives each block of that size its entry."""
        return np.take(blocks, np.arange(0, self.codes.shape[self.axis], block) // self.block, self.axis)

    def tensor(self, builder: Any, sized_inputs: Sequence[Expr]) -> Expr:
        steps = self.codes.astype(np.float32) - self._spread(self.zeros)
        return relax.const((steps * self._spread(self.scales)).astype(self.scales.dtype), self.scales.dtype.name)

    def transposed(self) -> "Dequantized":
        return Dequantized(self.codes.T, self.scales.T, self.zeros.T, self.codes.ndim - 1 - self.axis, self.block)

    def product(self, builder: Any, x: Expr) -> Expr:
        """Returns x times these weights, which are widened only if their blocks do not suit the kernel."""
        block, shape = math.gcd(self.block, len(self.codes)), known_shape(x)
        if self.codes.ndim != 2 or self.axis or block % _SMALLEST_BLOCK or not shape:
            return relax.op.matmul(x, self.tensor(builder, ()))
        lowest = min(int(self.codes.min()), 0)
        codes = (self.codes.astype(np.int16) - lowest).astype(np.uint8)
        zeros = self._spread(self.zeros, block).astype(np.float32) - lowest
        arrays = codes, self._spread(self.scales, block).astype(np.float32), zeros
        operands = (relax.const(np.ascontiguousarray(one), one.dtype.name) for one in arrays)
        wide = x if dtype_of(x) == "float32" else builder.emit(relax.op.astype(x, "float32"))
        result = builder.emit_te(_plain_product, wide, *operands, primfunc_name_hint=FUNCTION)
        return result if wide is x else relax.op.astype(result, dtype_of(x))


def _plain_product(x: Any, codes: Any, scales: Any, zeros: Any) -> Any:
    """TVM runs this only where Lockstep's kernel cannot take its place."""
    step, block = te.reduce_axis((0, codes.shape[0])), codes.shape[0] // scales.shape[0]

    def element(*index: Expr) -> Expr:
        *row, column = index
        weight = (codes[step, column].astype("float32") - zeros[step // block, column]) * scales[step // block, column]
        return te.sum(x[(*row, step)] * weight, step)

    return te.compute([*[*x.shape][:-1], codes.shape[1]], element, name=FUNCTION)


def _unpacked(packed: Array, bits: int, rows: int) -> Array:
    """Returns the codes in each row of bytes, of which the low bits come first."""
    parts = [packed.reshape(rows, -1) >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(rows, -1)


def matmul_n_bits(builder: Any, inputs: Sequence[Expr], attributes: Mapping[str, Any]) -> Expr:
    x, *given, groups, bias = [*inputs, *[None] * 6][:6]
    packed, scales, zeros = (None if one is None else constant_value(one) for one in given)
    depth, columns, bits, block = attributes["K"], attributes["N"], attributes.get("bits", 4), attributes["block_size"]
    if packed is None or scales is None or (zeros is None) != (given[2] is None):
        raise ValueError("its weights are not constant")
    if groups is not None or bits not in (2, 4, 8):
        raise ValueError("it takes 2, 4 or 8 bits, and no g_idx")
    scales = scales.reshape(columns, -1)
    if zeros is None:
        zeros = np.full(scales.shape, 1 << bits - 1)
    elif zeros.dtype == np.uint8:
        zeros = _unpacked(zeros, bits, columns)[:, : scales.shape[1]]
    weights = Dequantized(_unpacked(packed, bits, columns)[:, :depth], scales, zeros.reshape(scales.shape), 1, block)
    result = weights.transposed().product(builder, x)
    return result if bias is None else relax.op.add(result, bias)


def dequantized(inputs: Sequence[Expr], attributes: Mapping[str, Any], filters: int | None) -> Dequantized | None:
    """Takes a constant in blocks, or a matrix with one scale or one for each of its `filters`, which names an axis."""
    given = [*inputs, None][:3]
    codes, scales, zeros = (None if one is None else constant_value(one) for one in given)
    if (
        codes is None
        or scales is None
        or (zeros is None) != (given[2] is None)
        or codes.dtype.name not in ("int8", "uint8")
    ):
        return None
    if attributes.get("output_dtype"):
        return None
    zeros, axis = np.zeros(scales.shape) if zeros is None else zeros, attributes.get("axis", 1) % max(codes.ndim, 1)
    if block := attributes.get("block_size"):
        return Dequantized(codes, scales, zeros, axis, block)
    if filters is None or codes.ndim != 2 or (scales.size > 1 and axis != filters):
        return None
    each = (np.expand_dims(np.broadcast_to(one.ravel(), codes.shape[filters]), 1 - filters) for one in (scales, zeros))
    return Dequantized(codes, next(each), next(each), 1 - filters, codes.shape[1 - filters])
