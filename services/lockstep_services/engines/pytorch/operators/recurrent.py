"""Translates LSTM, GRU and RNN: with PyTorch's own kernels where those compute the same, and else step by step."""

from collections.abc import Callable, Sequence

import torch
from torch.nn import functional as F

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engines.pytorch.node import Node, Tensor, operator

_ACTIVATIONS = {"sigmoid": torch.sigmoid, "tanh": torch.tanh, "relu": torch.relu}
_DEFAULTS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
# These are the positions of PyTorch's gates among ONNX's.
_GATE_ORDER = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}
_KERNELS = {"LSTM": torch.lstm, "GRU": torch.gru, "RNN": torch.rnn_tanh}
_States = list[Tensor]


def _weights(node: Node, direction: int) -> list[Tensor]:
    """Returns one direction's two matrices and two biases."""
    w, r = node[1][direction], node[2][direction]
    return [w, r, *(node[3][direction] if node.has(3) else w.new_zeros(2 * len(w))).chunk(2)]


def _with_kernel(node: Node, x: Tensor, states: _States) -> tuple[Tensor, _States]:
    order, directions = _GATE_ORDER[node.op_type], len(states[0])

    def reordered() -> list[Tensor]:
        parts = [part.chunk(len(order)) for direction in range(directions) for part in _weights(node, direction)]
        return [torch.cat([gates[index] for index in order]) for gates in parts]

    initial = [state.contiguous() for state in states] if node.op_type == "LSTM" else states[0].contiguous()
    weights = node.derived("weights", [1, 2, 3], reordered)
    y, *last = _KERNELS[node.op_type](x, initial, weights, True, 1, 0.0, False, directions == 2, False)
    return y.reshape(*y.shape[:2], directions, -1).transpose(1, 2), last


def _cell(node: Node, direction: int, names: Sequence[str]) -> Callable[[Tensor, _States], _States]:
    """Returns one step, which takes the product of its input and the states."""
    _, r, _, bias = _weights(node, direction)
    size, limit = r.shape[1], node.attribute("clip")

    def activate(index: int, x: Tensor) -> Tensor:
        return _ACTIVATIONS[names[index]](x if limit is None else x.clamp(-limit, limit))

    def lstm(given: Tensor, states: _States) -> _States:
        i, o, f, c = (given + F.linear(states[0], r, bias)).chunk(4, 1)
        peek_i, peek_o, peek_f = node[7][direction].chunk(3) if node.has(7) else (0, 0, 0)
        cell = activate(0, f + peek_f * states[1]) * states[1] + activate(0, i + peek_i * states[1]) * activate(1, c)
        return [activate(0, o + peek_o * cell) * _ACTIVATIONS[names[2]](cell), cell]

    def gru(given: Tensor, states: _States) -> _States:
        [h], gates, rest = states, slice(2 * size), slice(2 * size, None)
        z, reset = activate(0, given[:, gates] + F.linear(h, r[gates], bias[gates])).chunk(2, 1)
        if node.attribute("linear_before_reset", 0):
            recurrent = reset * F.linear(h, r[rest], bias[rest])
        else:
            recurrent = F.linear(reset * h, r[rest], bias[rest])
        return [(1 - z) * activate(1, given[:, rest] + recurrent) + z * h]

    def rnn(given: Tensor, states: _States) -> _States:
        return [activate(0, given + F.linear(states[0], r, bias))]

    return {"LSTM": lstm, "GRU": gru, "RNN": rnn}[node.op_type]


def _by_steps(
    node: Node, x: Tensor, initial: _States, names: Sequence[str], is_reverse: bool
) -> tuple[Tensor, _States]:
    sequences, finals, count = [], [], len(_DEFAULTS[node.op_type])
    for direction in range(len(initial[0])):
        cell, (w, _, bias, _) = _cell(node, direction, names[direction * count :]), _weights(node, direction)
        products, states, outputs = F.linear(x, w, bias), [state[direction] for state in initial], {}
        for time in range(len(x))[:: -1 if is_reverse or direction else 1]:
            new = cell(products[time], states)
            outputs[time] = new[0]
            if node.has(4):
                is_inside = (node[4] > time)[:, None]
                outputs[time] = torch.where(is_inside, new[0], torch.zeros_like(new[0]))
                new = [torch.where(is_inside, *pair) for pair in zip(new, states, strict=True)]
            states = new
        sequences.append(torch.stack([outputs[time] for time in range(len(x))]))
        finals.append(states)
    return torch.stack(sequences, 1), [torch.stack(parts) for parts in zip(*finals, strict=True)]


@operator(*_DEFAULTS)
def _recurrent(node: Node) -> tuple[Tensor, ...]:
    node.require("input_forget", 0)
    node.ignore("hidden_size", "output_sequence")
    is_batch_first, (directions, _, size) = node.attribute("layout", 0), node[2].shape
    x = node[0].transpose(0, 1) if is_batch_first else node[0]
    states = [
        (node[index].transpose(0, 1) if is_batch_first else node[index])
        if node.has(index)
        else x.new_zeros(directions, x.shape[1], size)
        for index in ((5, 6) if node.op_type == "LSTM" else (5,))
    ]
    usual = _DEFAULTS[node.op_type] * directions
    names = [name.decode().lower() for name in node.attribute("activations", [])][: len(usual)] or usual
    if unknown := set(names) - _ACTIVATIONS.keys():
        raise UnsupportedNode(f"the activation {min(unknown)} is not implemented")
    is_reverse = node.require("direction", "forward", "reverse", "bidirectional") == "reverse"
    is_whole = node.is_constant(4) and all(length == len(x) for length in node.static(4, []))
    is_usual = names == usual and node.attribute("clip") is None and not node.has(7) and not is_reverse
    if is_whole and is_usual and (node.op_type != "GRU" or node.attribute("linear_before_reset", 0)):
        y, last = _with_kernel(node, x, states)
    else:
        y, last = _by_steps(node, x, states, names, is_reverse)
    return (y.permute(2, 0, 1, 3), *(state.transpose(0, 1) for state in last)) if is_batch_first else (y, *last)
