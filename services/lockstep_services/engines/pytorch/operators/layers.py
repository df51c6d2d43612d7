"""Translates matrix products, normalisations and attention."""

import math

import torch
from torch.nn import functional as F

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engines.pytorch.fusions import LINEAR, STANDARDISE
from lockstep_services.engines.pytorch.node import Node, Tensor, operator
from lockstep_services.engines.pytorch.operators.shapes import pad


@operator("MatMul", LINEAR)
def _matmul(node: Node) -> Tensor:
    a, b = node[0], node[1]
    if node.is_constant(1) and b.ndim == 2:
        # This is the layout in which torch.nn.Linear keeps its weights.
        return F.linear(a, node.derived("weight", [1], lambda: b.t().contiguous()), node.optional(2))
    return torch.matmul(a, b)


@operator("Gemm")
def _gemm(node: Node) -> Tensor:
    node.ignore("broadcast")
    a, b = (node[index].t() if node.attribute(f"trans{name}", 0) else node[index] for index, name in enumerate("AB"))
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    if node.has(2):
        return torch.addmm(node[2], a, b, beta=beta, alpha=alpha)
    return torch.mm(a, b) if alpha == 1 else (torch.mm(a, b) * alpha).to(a.dtype)


@operator("Einsum")
def _einsum(node: Node) -> Tensor:
    y = torch.einsum(node.attribute("equation"), *node.tensors())
    return y if y.dtype == node[0].dtype else y.to(node[0].dtype)


def per_channel(x: Tensor, rank: int) -> Tensor:
    return x.reshape(-1, *[1] * (rank - 2))


@operator("BatchNormalization")
def _batch_norm(node: Node) -> Tensor:
    node.require("training_mode", 0)
    node.require("spatial", 1)
    node.ignore("momentum", "is_test", "consumed_inputs")
    x, *rest = node.tensors()
    scale, bias, mean, variance = (one.to(torch.promote_types(x.dtype, torch.float32)) for one in rest)
    y = F.batch_norm(x if x.ndim > 1 else x[:, None], mean, variance, scale, bias, eps=node.attribute("epsilon", 1e-5))
    return y if x.ndim > 1 else y[:, 0]


def _stashed(node: Node, x: Tensor) -> Tensor:
    node.require("stash_type", 1)
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


@operator("LayerNormalization")
def _layer_norm(node: Node) -> Tensor:
    node.require("stash_type", 1)
    x, scale, bias, epsilon = node[0], node[1], node.optional(2), node.attribute("epsilon", 1e-5)
    axis = node.axis(x.ndim, -1)
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        y = F.layer_norm(x, shape, scale, bias, epsilon)
    else:
        y = F.layer_norm(x, shape, eps=epsilon) * scale + (0 if bias is None else bias)
    if not (node.wants(1) or node.wants(2)):
        return y
    variance, mean = torch.var_mean(_stashed(node, x), [*range(axis, x.ndim)], unbiased=False, keepdim=True)
    return y, mean.float(), (variance + epsilon).rsqrt().float()


@operator(STANDARDISE)
def _standardise(node: Node) -> Tensor:
    return F.layer_norm(node[0], node[0].shape[-1:], eps=node.attribute("epsilon"))


@operator("RMSNormalization")
def _rms_norm(node: Node) -> Tensor:
    x = _stashed(node, node[0])
    power = (x * x).mean([*range(node.axis(x.ndim, -1), x.ndim)], True)
    return (x * (power + node.attribute("epsilon", 1e-5)).rsqrt()).to(node[1].dtype) * node[1]


@operator("InstanceNormalization", "GroupNormalization")
def _group_norm(node: Node) -> Tensor:
    node.require("stash_type", 1)
    x, scale, bias = node.tensors()
    # The scale is per group before opset 21, and per channel since.
    if (repeats := x.shape[1] // len(scale)) > 1:
        scale, bias = scale.repeat_interleave(repeats), bias.repeat_interleave(repeats)
    return torch.group_norm(x, node.attribute("num_groups", x.shape[1]), scale, bias, node.attribute("epsilon", 1e-5))


@operator("LpNormalization")
def _lp_norm(node: Node) -> Tensor:
    x = node[0]
    norm = torch.linalg.vector_norm(x, node.require("p", 2, 1), node.axis(x.ndim, -1), True)
    return x / torch.where(norm == 0, torch.ones_like(norm), norm)


@operator("LRN")
def _local_response_norm(node: Node) -> Tensor:
    x, size = node[0], node.attribute("size")
    squares = pad((x * x).reshape(len(x), 1, x.shape[1], -1), [((size - 1) // 2, size // 2), (0, 0)])
    mean = F.avg_pool2d(squares, (size, 1), 1).reshape(x.shape)
    return x / (node.attribute("bias", 1.0) + node.attribute("alpha", 1e-4) * mean) ** node.attribute("beta", 0.75)


@operator("Attention")
def _attention(node: Node) -> Tensor:
    node.require("softmax_precision", 1)
    node.require("softcap", 0)
    # It selects the fourth output, which this does not make.
    node.ignore("qk_matmul_output_mode")
    heads = [node.attribute(name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    q, k, v = (
        x if x.ndim == 4 else x.reshape(*x.shape[:2], count, -1).transpose(1, 2)
        for x, count in zip((node[0], node[1], node[2]), heads, strict=True)
    )
    if (repeats := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    mask, is_causal = node.optional(3), bool(node.attribute("is_causal", 0))
    if any(map(node.has, (4, 5, 6))) or (mask is not None and mask.shape[-1] != k.shape[2]):
        raise UnsupportedNode("a cache and a short mask are not implemented")
    if mask is not None and is_causal:
        visible, is_causal = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(), False
        mask = mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -math.inf)
    if mask is not None and mask.ndim < 2:
        mask = mask[None]
    y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=node.attribute("scale"))
    return y if node[0].ndim == 4 else y.transpose(1, 2).flatten(2)
