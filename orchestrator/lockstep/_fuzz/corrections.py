"""Computes, from the specification, the operators that ONNX's reference evaluator gets wrong or is slow at."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lockstep._fuzz.defined import Call
from lockstep_proto._tensors import Array


def _windows(call: Call, x: Array, padding: float, overhang: float) -> Array:
    """Returns [batch, channels, *positions, taps]. `overhang` is what lies beyond the padding under `ceil_mode`."""
    kernel = np.array(call.get("kernel_shape"))
    rank, sizes = len(kernel), np.array(x.shape[2:])
    strides, dilations = (np.array(call.get(name, [1] * rank)) for name in ("strides", "dilations"))
    spans, pads = (kernel - 1) * dilations + 1, np.reshape(call.get("pads", [0] * 2 * rank), (2, rank))
    if (pads >= kernel).any():
        raise ValueError("a window may lie wholly in the padding")
    if call.get("auto_pad").startswith("SAME"):
        total = np.maximum((-(-sizes // strides) - 1) * strides + spans - sizes, 0)
        pads = np.stack([total // 2, total - total // 2])[:: 1 if call.get("auto_pad") == "SAME_UPPER" else -1]
    room = sizes + pads.sum(0) - spans
    if (room < 0).any():
        raise ValueError("the window is larger than the image")
    beyond = -room % strides * call.get("ceil_mode", 0)
    x = np.pad(x, [(0, 0), (0, 0), *pads.T], constant_values=padding)
    x = np.pad(x, [(0, 0), (0, 0), *((0, one) for one in beyond)], constant_values=overhang)
    steps = (slice(None, None, step) for step in (1, 1, *strides, *dilations))
    windows = sliding_window_view(x, tuple(spans), tuple(range(2, x.ndim)))[(*steps,)]
    return np.reshape(windows, (*windows.shape[: x.ndim], kernel.prod()))


def _pool(call: Call) -> list[Array]:
    x, op_type = call.x.astype(np.float64), call.node.op_type
    ones = np.ones((1, 1, *x.shape[2:]))
    inside = _windows(call, ones, 0, 0).sum(-1)
    if not inside.all():
        raise ValueError("a window lies wholly in the padding")
    # It is disputed how an overhang counts in a norm or among padding, so such a result is NaN, which rejects the node.
    if op_type == "LpPool":
        return [np.linalg.norm(_windows(call, x, 0, np.nan), call.get("p"), -1).astype(call.x.dtype)]
    if op_type == "AveragePool":
        counts = _windows(call, ones, 1, np.nan).sum(-1) if call.get("count_include_pad") else inside
        return [(_windows(call, x, 0, 0).sum(-1) / counts).astype(call.x.dtype)]
    windows, places = _windows(call, x, -np.inf, -np.inf), _windows(call, np.arange(x.size).reshape(x.shape), 0, 0)
    if call.get("storage_order") and len(call.node.outputs) > 1:
        raise ValueError("the specification does not say how the batch and the channels count in column-major order")
    return [windows.max(-1).astype(call.x.dtype), np.take_along_axis(places, windows.argmax(-1)[..., None], -1)[..., 0]]


def _transposed_convolution(call: Call) -> list[Array]:
    x, weights, groups = call.x.astype(np.float64), call.get("W"), call.get("group")
    sizes, kernel, rank = np.array(x.shape[2:]), np.array(weights.shape[2:]), x.ndim - 2
    strides, dilations = (np.array(call.get(name, [1] * rank)) for name in ("strides", "dilations"))
    extra, pads = np.array(call.get("output_padding", 0)), np.reshape(call.get("pads", [0] * 2 * rank), (2, rank))
    whole = (sizes - 1) * strides + (kernel - 1) * dilations + 1 + extra
    if (extra >= np.maximum(strides, dilations)).any() or tuple(call.get("kernel_shape", kernel)) != tuple(kernel):
        raise ValueError("the attributes do not fit")
    if call.get("auto_pad").startswith("SAME"):
        if call.opset < 11:
            raise ValueError("these opsets contradict themselves on the side that gets more padding")
        total = whole - sizes * strides
        pads = np.stack([total // 2, total - total // 2])[:: 1 if call.get("auto_pad") == "SAME_UPPER" else -1]
    by_group = (
        x.reshape(len(x), groups, len(weights) // groups, *sizes),
        weights.reshape(groups, -1, *weights.shape[1:]),
    )
    result = np.zeros((len(x), groups * weights.shape[1], *whole))
    for tap in np.ndindex(*kernel):
        reached = result[:, :, *map(slice, tap * dilations, tap * dilations + (sizes - 1) * strides + 1, strides)]
        reached += np.einsum("ngc...,gck->ngk...", by_group[0], by_group[1][..., *tap]).reshape(reached.shape)
    result += call.get("B", np.zeros(1)).reshape(-1, *[1] * rank)
    return [result[:, :, *map(slice, pads[0], whole - pads[1])].astype(call.x.dtype)]


def _global_pool(call: Call) -> list[Array]:
    axes, x = tuple(range(2, call.x.ndim)), call.x.astype(np.float64)
    if call.node.op_type == "GlobalMaxPool":
        return [call.x.max(axes, keepdims=True)]
    return [((np.abs(x) ** call.get("p")).sum(axes, keepdims=True) ** (1 / call.get("p"))).astype(call.x.dtype)]


def _softmax(call: Call) -> list[Array]:
    x, axis = call.x.astype(np.float64), call.get("axis")
    if axis >= x.ndim:
        raise ValueError("the default axis is one that the tensor lacks")
    if call.opset < 13:
        x, axis = x.reshape(int(np.prod(x.shape[:axis])), -1), 1
    shifted = x - x.max(axis, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    hard = (np.cumsum(shifted == 0, axis) == 1) & (shifted == 0)
    result = {"Softmax": np.exp(logs), "LogSoftmax": logs, "Hardmax": hard}[call.node.op_type]
    return [result.reshape(call.x.shape).astype(call.x.dtype)]


def _local_response_norm(call: Call) -> list[Array]:
    x, size = call.x.astype(np.float64), call.get("size")
    squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    sums = sliding_window_view(squares, size, 1).sum(-1)
    return [(x / (call.get("bias") + call.get("alpha") / size * sums) ** call.get("beta")).astype(call.x.dtype)]


def _batch_norm(call: Call) -> list[Array]:
    x = call.x.astype(np.float64)
    scale, bias, mean, variance = (one.reshape(x.shape[1], *[1] * (x.ndim - 2)) for one in call.arrays[1:])
    return [((x - mean) / np.sqrt(variance + call.get("epsilon")) * scale + bias).astype(call.x.dtype)]


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _recurrent_step(call: Call, direction: int, x: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
    weights, recurrence = (call.get(name)[direction].astype(np.float64) for name in "WR")
    biases = np.split(call.get("B", np.zeros((2, 2 * len(weights))))[direction], 2)
    fresh, old = x @ weights.T + biases[0], hidden @ recurrence.T + biases[1]
    if call.node.op_type == "RNN":
        return np.tanh(fresh + old), cell
    if call.node.op_type == "GRU":
        update, reset, _ = map(_sigmoid, np.split(fresh + old, 3, 1))
        last = slice(2 * hidden.shape[1], None)
        kept = (reset * hidden) @ recurrence[last].T + biases[1][last]
        candidate = np.tanh(fresh[:, last] + (reset * old[:, last] if call.get("linear_before_reset") else kept))
        return (1 - update) * candidate + update * hidden, cell
    entry, out, forget, candidate = np.split(fresh + old, 4, 1)
    peepholes = np.split(call.get("P", np.zeros((2, 3 * hidden.shape[1])))[direction], 3)
    cell = _sigmoid(forget + peepholes[2] * cell) * cell + _sigmoid(entry + peepholes[0] * cell) * np.tanh(candidate)
    return _sigmoid(out + peepholes[1] * cell) * np.tanh(cell), cell


def _recurrent(call: Call) -> list[Array]:
    if call.node.attributes.keys() & {"activations", "clip", "input_forget"}:
        raise ValueError("the specification has no equations for these attributes")

    def turned(array: Array) -> Array:
        return array.swapaxes(0, 1) if call.get("layout") else array

    x, count, size = turned(call.x), 1 + (call.get("direction") == "bidirectional"), call.get("hidden_size")
    steps, batch = x.shape[:2]
    if call.get("R").shape[::2] != (count, size):
        raise ValueError("the weights do not fit")
    lengths, results = call.get("sequence_lens", np.full(batch, steps)), np.zeros((steps, count, batch, size))
    zeros = turned(np.zeros((count, batch, size)))
    hidden, cell = (turned(call.get(name, zeros)).astype(np.float64) for name in ("initial_h", "initial_c"))
    for direction in range(count):
        for step in range(steps)[:: -1 if direction or call.get("direction") == "reverse" else 1]:
            rows = step < lengths
            new = _recurrent_step(call, direction, x[step], hidden[direction], cell[direction])
            hidden[direction, rows], cell[direction, rows] = new[0][rows], new[1][rows]
            results[step, direction, rows] = new[0][rows]
    results = results.transpose(2, 0, 1, 3) if call.get("layout") else results
    return [one.astype(x.dtype) for one in (results, turned(hidden), turned(cell))]


CORRECTIONS: dict[str, Callable[[Call], list[Array]]] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("GlobalLpPool", "GlobalMaxPool"), _global_pool),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    "BatchNormalization": _batch_norm,
    "ConvTranspose": _transposed_convolution,
    "LRN": _local_response_norm,
}
