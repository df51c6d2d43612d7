"""Translates matrix products, normalisations, attention and resizing."""

import math
from collections.abc import Sequence

import megengine.functional as F
import numpy as np

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engine_api.resize import AxisPlan, plan_resize
from lockstep_services.engines.megengine.layouts import unblocked
from lockstep_services.engines.megengine.node import Node, Tensor, constant, operator
from lockstep_services.engines.megengine.operators.elementwise import require_float, select
from lockstep_services.engines.megengine.operators.reductions import reduce_axes, softmax
from lockstep_services.engines.megengine.operators.shapes import broadcast, take


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Computes NumPy's matmul with one plain or batched kernel."""
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    if b.ndim <= 2:
        return F.matmul(a.reshape(-1, a.shape[-1]), b.reshape(b.shape[0], -1)).reshape(shape)
    a = a.reshape(1, -1) if a.ndim == 1 else a
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (broadcast(x, (*batch, *x.shape[-2:])).reshape(-1, *x.shape[-2:]) for x in (a, b))
    return F.matmul(a, b).reshape(shape)


@operator("MatMul")
def _matmul(node: Node) -> Tensor:
    return _product(require_float(node[0]), node[1])


@operator("Gemm")
def _gemm(node: Node) -> Tensor:
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    a, b = require_float(node[0]), node[1]
    if node.attribute("transA", 0) and a.ndim > 1:
        a = F.swapaxes(a, a.ndim - 2, a.ndim - 1)
    y = F.matmul(a.reshape(-1, a.shape[-1]), b, transpose_b=bool(node.attribute("transB", 0)))
    y = y.reshape(*a.shape[:-1], y.shape[1])
    y = y if alpha == 1 else y * alpha
    addend = node[2] if node.has(2) else None
    return y if addend is None or beta == 0 else y + (addend if beta == 1 else addend * beta)


def _per_channel(x: Tensor, rank: int) -> Tensor:
    return x.reshape(1, -1, *[1] * (rank - 2))


def _standardise(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the standardised tensor, its mean and its inverse deviation.

    F.layer_norm takes twice as long as this on a CPU, and nchw88 raises on it after a convolution.
    """
    mean = reduce_axes(F.mean, require_float(x), axes)
    centred = x - mean
    inverse_deviation = (reduce_axes(F.mean, centred * centred, axes) + epsilon) ** -0.5
    return centred * inverse_deviation, mean, inverse_deviation


@operator("BatchNormalization")
def _batch_norm(node: Node) -> Tensor:
    node.require("training_mode", 0)
    node.require("spatial", 1)
    node.ignore("momentum")
    x, scale, bias, mean, variance = node.tensors()
    factor = scale / F.sqrt(variance + node.attribute("epsilon", 1e-5))
    if x.ndim == 1:
        return x * factor + (bias - mean * factor)
    return require_float(x) * _per_channel(factor, x.ndim) + _per_channel(bias - mean * factor, x.ndim)


@operator("LayerNormalization")
def _layer_norm(node: Node) -> tuple[Tensor, ...]:
    node.require("stash_type", 1)
    x = node[0]
    y, *statistics = _standardise(x, range(node.axis(x.ndim, -1), x.ndim), node.attribute("epsilon", 1e-5))
    return (y * node[1] + node[2] if node.has(2) else y * node[1], *statistics)


@operator("RMSNormalization")
def _rms_norm(node: Node) -> Tensor:
    node.require("stash_type", 1)
    x = require_float(node[0])
    power = reduce_axes(F.mean, x * x, range(node.axis(x.ndim, -1), x.ndim))
    return x * (power + node.attribute("epsilon", 1e-5)) ** -0.5 * node[1]


@operator("InstanceNormalization", "GroupNormalization")
def _group_norm(node: Node) -> Tensor:
    node.require("stash_type", 1)
    x, scale, bias = node.tensors()
    groups = node.attribute("num_groups", x.shape[1])
    y, _, _ = _standardise(x.reshape(x.shape[0], groups, -1), [2], node.attribute("epsilon", 1e-5))
    # The scale is per group before opset 21, and per channel since.
    y = y.reshape(x.shape[0], scale.shape[0], -1)
    return (y * _per_channel(scale, 3) + _per_channel(bias, 3)).reshape(x.shape)


@operator("LpNormalization")
def _lp_norm(node: Node) -> Tensor:
    x = require_float(node[0])
    axes = [node.axis(x.ndim, -1)]
    norm = (
        F.sqrt(reduce_axes(F.sum, x * x, axes)) if node.require("p", 2, 1) == 2 else reduce_axes(F.sum, F.abs(x), axes)
    )
    return select(F.equal(norm, 0.0), constant(0, x.dtype), x / norm)


@operator("Attention")
def _attention(node: Node) -> Tensor:
    node.require("softmax_precision", 1)
    # It selects the fourth output, which is refused.
    node.ignore("qk_matmul_output_mode")
    heads = [node.attribute(name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    q, k, v = (
        x if x.ndim == 4 else F.transpose(x.reshape(*x.shape[:2], count, -1), (0, 2, 1, 3))
        for x, count in zip((require_float(node[0]), node[1], node[2]), heads, strict=True)
    )
    shared = np.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    k, v = take(k, 1, shared.tolist()), take(v, 1, shared.tolist())
    scores = _product(q, F.transpose(k, (0, 1, 3, 2))) * node.attribute("scale", q.shape[-1] ** -0.5)
    if cap := node.attribute("softcap", 0):
        scores = F.tanh(scores / cap) * cap
    hidden = constant(-math.inf, "float32")
    if node.attribute("is_causal", 0):
        scores = select(constant(np.tri(*scores.shape[-2:]), "bool"), scores, hidden)
    weights = softmax(scores, [3])
    if node.has(3):
        if node[3].shape[-1] != k.shape[2]:
            raise UnsupportedNode("a mask that is shorter than the keys is not implemented")
        scores = select(node[3], scores, hidden) if node[3].dtype == np.bool_ else scores + node[3]
        # A row that may attend to nothing gives zeros.
        attends = reduce_axes(F.max, (scores > hidden).astype("float32"), [3]) > 0
        weights = select(attends, softmax(scores, [3]), constant(0, "float32"))
    y = _product(weights, v)
    return y if node[0].ndim == 4 else F.transpose(y, (0, 2, 1, 3)).reshape(*node[0].shape[:2], -1)


def _native_mode(x: Tensor, plans: Sequence[AxisPlan]) -> str | None:
    """Returns the mode in which MegEngine's own kernel reads the planned positions, if there is one."""
    if x.ndim != 4 or x.dtype != np.float32 or [plan.axis for plan in plans] != [2, 3]:
        return None
    modes = {"nearest", "bilinear"}
    for plan in plans:
        size, (factor, rest) = x.shape[plan.axis], divmod(len(plan.positions), x.shape[plan.axis])
        # With these factors its float32 arithmetic finds each position exactly.
        if rest or factor.bit_count() != 1 or size == 1:
            return None
        index = np.arange(size * factor)
        read = {"nearest": index // factor, "bilinear": np.clip((index + 0.5) / factor - 0.5, 0, size - 1)}
        modes = {mode for mode in modes if np.array_equal(read[mode], plan.positions)}
    return min(modes, default=None)


@operator("Resize", "Upsample", static=(1, 2, 3))
def _resize(node: Node) -> Tensor:
    x = node[0]
    plans = list(plan_resize(node, x.shape))
    if mode := _native_mode(x, plans):
        return F.vision.interpolate(unblocked(x), size=tuple(len(plan.positions) for plan in plans), mode=mode)
    for plan in plans:
        low = take(x, plan.axis, plan.low)
        if plan.low == plan.high:
            x = low
        else:
            share = constant(plan.share_of_high(x.ndim), "float32")
            x = require_float(low) * (1.0 - share) + take(x, plan.axis, plan.high) * share
    return x
