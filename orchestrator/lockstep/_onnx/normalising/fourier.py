"""Writes STFT as a strided convolution, and DFT as a matrix product. Their weights are sines and cosines."""

import math

import numpy as np

from lockstep._onnx.normalising.builder import Builder, NotRewritable, Value, array_of, shape_of
from lockstep_proto._tensors import Array

# The weights grow with the square of this.
_LONGEST = 4096


def _basis(length: int, bins: int, parts: int, *, is_inverse: bool = False) -> Array:
    """Returns weights as [bins, 2, parts, length]. The signal has 1 part if it is real, and 2 if it is complex."""
    if length > _LONGEST:
        raise NotRewritable
    angles = 2 * np.pi / length * (np.outer(np.arange(bins), np.arange(length)) % length)
    waves = np.exp(1j * angles) / length if is_inverse else np.exp(-1j * angles)
    # The sine of a half turn must be zero exactly, or the sign of a phase would be left to chance.
    real, imaginary = (np.where(np.abs(one) < 1e-12 / length, 0, one) for one in (waves.real, waves.imag))
    rows = [np.stack([real, -imaginary], 1), np.stack([imaginary, real], 1)]
    return np.stack(rows, 1)[:, :, :parts]


def short_time_transform(add: Builder) -> list[Value]:
    # ONNX asks for a last axis of 1, which exporters often leave out.
    batch, samples, parts, *_ = [*shape_of(add.input(0)), 1]
    window = add.input(2)
    length = shape_of(window)[0] if window else int(array_of(add.input(3)).item())
    bins = length // 2 + 1 if add.attribute("onesided", 1) else length
    step = int(array_of(add.input(1)).item())
    weights = _basis(length, bins, parts).reshape(2 * bins, parts, length) * (array_of(window) if window else 1)
    signal = add.transpose(add.reshape(add.input(0), [batch, samples, parts]), [0, 2, 1])
    kernel = add.constant(weights, add.node.inputs[0].dtype.numpy())
    spectra = add("Conv", signal, kernel, strides=[step], kernel_shape=[length])
    return [add.reshape(add.transpose(spectra, [0, 2, 1]), [batch, (samples - length) // step + 1, bins, 2])]


def transform(add: Builder) -> list[Value]:
    *shape, parts = shape_of(add.input(0))
    is_inverse = bool(add.attribute("inverse", 0))
    is_one_sided = bool(add.attribute("onesided", 0))
    if is_inverse and is_one_sided:
        raise NotRewritable
    # Opset 20 made the axis an input, and changed its default.
    default = add.attribute("axis", 1) if add.node.graph.opset_imports[""] < 20 else -2
    axis = (int(array_of(add.input(2)).item()) if add.input(2) else default) % (len(shape) + 1)
    size = shape[axis]
    length = int(array_of(add.input(1)).item()) if add.input(1) else size
    bins = length // 2 + 1 if is_one_sided else length
    # The signal is cut to the length, or padded with zeros.
    weights = np.zeros((size, parts, bins, 2))
    weights[:length] = _basis(length, bins, parts, is_inverse=is_inverse).transpose(3, 2, 0, 1)[:size]
    order = [*(other for other in range(len(shape)) if other != axis), axis, len(shape)]
    others = [shape[other] for other in order[:-2]]
    rows = add.reshape(add.transpose(add.input(0), order), [math.prod(others), size * parts])
    matrix = add.constant(weights.reshape(size * parts, 2 * bins), add.node.inputs[0].dtype.numpy())
    spectra = add.reshape(add("MatMul", rows, matrix), [*others, bins, 2])
    return [add.transpose(spectra, np.argsort(order).tolist())]
