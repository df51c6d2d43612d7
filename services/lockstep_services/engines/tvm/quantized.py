"""Defines integer kernels for products whose operands were quantized and dequantized again, as in a QDQ model.

Between kernels a quantized tensor is always unsigned, since that is what the CPU's instructions take.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import tvm
from tvm import te, tirx

from lockstep_proto._host import cpu_features
from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm import kernels
from lockstep_services.engines.tvm.byte_products import Method, sum_of_products
from lockstep_services.engines.tvm.cpu import Cpu, Tile
from lockstep_services.engines.tvm.kernels import Tensor, Window, shape_of
from lockstep_services.engines.tvm.vector_math import Expr, real

_OFFSETS = {"uint8": 0, "int8": 128}
# Two weights whose sizes add up to no more than this cannot overflow 16 bits, whatever bytes they meet.
_SAFE_PAIR = 128


@dataclass(frozen=True)
class QuantParams:
    """Holds a whole tensor's scale and zero point, for unsigned codes."""

    scale: float
    zero: int

    @staticmethod
    def of(scale: Array | None, zero: Array | None) -> "QuantParams | None":
        if scale is None or zero is None or (scale.size, zero.size) != (1, 1) or zero.dtype.name not in _OFFSETS:
            return None
        return QuantParams(float(scale.item()), int(zero.item()) + _OFFSETS[zero.dtype.name])

    def quantize(self, x: Tensor) -> Tensor:
        def code(*index: Expr) -> Expr:
            steps = tirx.nearbyint(x(*index) / real(self.scale)) + real(self.zero)
            return tirx.min(tirx.max(steps, real(0)), real(255)).astype("int32").astype("uint8")

        return te.compute(x.shape, code, name="quantize")

    def dequantize(self, codes: Tensor) -> Tensor:
        return te.compute(
            codes.shape,
            lambda *i: (codes(*i).astype("int32") - self.zero).astype("float32") * real(self.scale),
            name="dequantize",
        )


@dataclass(frozen=True)
class QuantizedWeights:
    """Holds integer steps and scales. Both have the shape of the float weights, which are their product."""

    steps: Array
    scales: Array

    def moved(self, move: Callable[[Array], Array]) -> "QuantizedWeights":
        return QuantizedWeights(move(self.steps), move(self.scales))


@dataclass
class Quantization:
    """Holds the quantized weights that one compilation has found, and counts how their products are computed."""

    uses_integers: bool = True
    integer_products: int = 0
    float_products: int = 0
    # This is keyed by content, because TVM's passes copy constants.
    _weights: dict[object, QuantizedWeights] = field(default_factory=dict)

    @staticmethod
    def _key(values: Array) -> object:
        return values.shape, hashlib.sha256(np.ascontiguousarray(values).data).digest()

    def remember(self, values: Array, weights: QuantizedWeights) -> None:
        self._weights[self._key(values)] = weights

    def lookup(self, values: Array) -> QuantizedWeights | None:
        """Returns the quantized weights that these float values came from, if any."""
        return self._weights.get(self._key(values)) if self._weights else None

    def dequantized(self, codes: Array, scale: Array, zero: Array, axis: int) -> Array:
        along = [-1 if index == axis % max(codes.ndim, 1) and scale.size > 1 else 1 for index in range(codes.ndim)]
        steps, scales = codes.astype(np.int32) - zero.reshape(along if zero.size > 1 else ()), scale.reshape(along)
        values: Array = np.asarray(steps.astype(np.float32) * scales)
        if codes.ndim > 1 and steps.min() >= -128 and steps.max() <= 127:
            self.remember(values, QuantizedWeights(steps.astype(np.int8), np.broadcast_to(scales, codes.shape)))
        return values


def _method(cpu: Cpu, steps: Array) -> Method | None:
    def has(feature: str, on_linux: str) -> bool:
        is_host = str(cpu.target.attrs["mcpu"]) == tvm.target.codegen.llvm_get_system_cpu()
        # A hypervisor may hide what the CPU's name promises.
        return tvm.target.codegen.llvm_cpu_has_features(feature, cpu.target) and (
            not is_host or on_linux in cpu_features()
        )

    if cpu.lanes < 8 or not (has("avx512bw", "avx512bw") if cpu.lanes == 16 else has("avx2", "avx2")):
        return None
    if has("avx512vnni", "avx512_vnni") if cpu.lanes == 16 else has("avxvnni", "avx_vnni"):
        return "vnni"
    sizes = np.abs(steps.astype(np.int16))
    return "pairs" if (sizes[0::2] + sizes[1::2]).max() <= _SAFE_PAIR else "singles"


def _in_words(codes: Tensor) -> Tensor:
    """Packs four bytes of the last axis into each int32. What fills the last word meets weights of zero.

    It is a copy. If the kernel read the bytes themselves, LLVM could not rule out that they are its own sums, and
    would store those after every step, which halves its speed.
    """
    *outer, depth = shape_of(codes)

    def word(*index: Expr) -> Expr:
        indices = (4 * index[-1] + offset for offset in range(4))
        first, *rest = (
            codes(*index[:-1], tirx.min(at, depth - 1) if depth % 4 else at).astype("int32") for at in indices
        )
        for offset, byte in enumerate(rest, 1):
            first = first | (byte << (8 * offset))
        return first

    return te.compute((*outer, math.ceil(depth / 4)), word, name=kernels.WORDS)


@dataclass(frozen=True)
class IntegerProduct:
    """Computes a matrix product, or a convolution without groups, with constant integer weights."""

    method: Method
    tile: Tile
    params: QuantParams
    result: Sequence[int]
    window: Window | None
    # These are the weights in words of four bytes, what the zero point adds to each column, and each column's scale.
    constants: tuple[Array, Array, Array]

    @staticmethod
    def of(
        params: QuantParams, matrix: QuantizedWeights, result: Sequence[int], window: Window | None, cpu: Cpu
    ) -> "IntegerProduct | None":
        """Returns the kernel, or None if the CPU has no instructions for it or a scale changes along the sum."""
        columns, taps = result[-1], math.prod(window.kernel) if window else 1
        by_tap = matrix.steps.reshape(taps, -1, columns)
        steps = np.pad(by_tap, [(0, 0), (0, -by_tap.shape[1] % 4), (0, 0)]).reshape(-1, columns)
        if not (method := _method(cpu, steps)) or (matrix.scales != matrix.scales[:1]).any():
            return None
        # Without VNNI, each step needs registers for its parts.
        spare = replace(cpu, registers=cpu.registers - {"vnni": 0, "pairs": 2, "singles": 4}[method])
        tiles = spare.tiles(result[-2], math.ceil(columns / cpu.lanes) * cpu.lanes, must_divide=False)
        tile = next((tile for tile in tiles if tile.columns % cpu.lanes == 0), Tile(min(result[-2], 4), cpu.lanes))
        words = np.ascontiguousarray(steps.reshape(-1, 4, columns).swapaxes(1, 2)).view("<i4")[..., 0]
        offsets = (params.zero * steps.sum(0, dtype=np.int64)).astype(np.int32)
        scales = (matrix.scales[0] * np.float32(params.scale)).astype(np.float32)
        return IntegerProduct(
            method, tile, params, result, window, (kernels.pack_weights(words, tile.columns), offsets, scales)
        )

    def compute(self, codes: Tensor, panels: Tensor, offsets: Tensor, scales: Tensor) -> Tensor:
        sums = kernels.tiled(
            self.result, self.tile, (self._convolution if self.window else self._matmul)(codes, panels)
        )
        return te.compute(
            self.result, lambda *i: (sums(*i) - offsets(i[-1])).astype("float32") * scales(i[-1]), name="rescale"
        )

    def _matmul(self, codes: Tensor, panels: Tensor) -> Callable[..., Expr]:
        left, k = _in_words(codes), te.reduce_axis((0, panels.shape[1]), "k")

        def term(batch: Sequence[Expr], row: Expr, panel: Expr, column: Expr) -> Expr:
            return sum_of_products(self.method, left(*batch, row, k), panels(panel, k, column), [k])

        return term

    def _convolution(self, codes: Tensor, panels: Tensor) -> Callable[..., Expr]:
        assert self.window
        width, depth = self.window.kernel[1], shape_of(panels)[1] // math.prod(self.window.kernel)
        zeros = tirx.const(int.from_bytes([self.params.zero] * 4, signed=True, byteorder="little"), "int32")
        read = self.window.reader(_in_words(codes), copy=True, filler=zeros)
        (y, x), k = self.window.axes(), te.reduce_axis((0, depth), "k")

        def term(batch: Sequence[Expr], pixel: Expr, panel: Expr, column: Expr) -> Expr:
            signed = panels(panel, (y * width + x) * depth + k, column)
            return sum_of_products(self.method, read(batch[0], pixel, y, x, k), signed, [y, x, k])

        return term
