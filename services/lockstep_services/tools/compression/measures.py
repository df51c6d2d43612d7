"""Measures what a model costs, and how far its outputs are from another's."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from lockstep_services.engine_api.adapter import Unsupported
from lockstep_services.tools.compression.rows import Rows, Tensors


def _attention_flops(query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def count_macs(model: Any, example: Tensors) -> int:
    """Returns the multiply-accumulates for one sample, in convolutions and matrix products."""
    uncounted = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    # Without gradients, PyTorch's transformer layers take a fused path that hides their products.
    with torch.enable_grad(), FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        model(*example)
    return int(counter.get_total_flops()) // 2 // len(example[0])


def float_pairs(outputs: Tensors, targets: Tensors, rows: Rows, batch: Tensors) -> list[tuple[Any, Any]]:
    """Pairs outputs with targets, without the elements where the target is not a number.

    Indices, and outputs whose shape varies, have no distance and are left out.
    """
    pairs = [(x, y) for x, y in zip(outputs, targets, strict=True) if y.is_floating_point() and x.shape == y.shape]
    pairs = [(rows.unpadded(x, batch), rows.unpadded(y, batch)) for x, y in pairs]
    return [(x[kept], y[kept]) for x, y in pairs if (kept := y.abs() < 1e30).any()]


class ReferenceOutputs:
    """Holds a model's outputs on some samples, to compare other models with."""

    def __init__(self, model: Any, rows: Rows, limit: int | None = None) -> None:
        self._rows, self._limit = rows, limit
        with torch.no_grad():
            self._targets = [model(*batch) for batch in rows.batches(limit)]
        self.is_usable = any(x.is_floating_point() and x.isfinite().any() for some in self._targets for x in some)

    def require(self, tool: str) -> "ReferenceOutputs":
        if not self.is_usable:
            raise Unsupported(f"{tool} needs an output of floats: pick one, such as the scores, with --output-name")
        return self

    def error(self, model: Callable[..., Tensors]) -> float:
        """Returns a model's rel_rms error, with each output and each batch counting the same."""
        shares = []
        with torch.no_grad():
            for batch, targets in zip(self._rows.batches(self._limit), self._targets, strict=True):
                shares += [
                    float(relative_square(x, y)) for x, y in float_pairs(model(*batch), targets, self._rows, batch)
                ]
        error = math.sqrt(sum(shares) / len(shares)) if shares else math.inf
        return error if math.isfinite(error) else math.inf


def relative_square(output: Any, target: Any) -> Any:
    return (output - target).square().mean() / target.square().mean().clamp(min=1e-20)


def in_chunks(model: Callable[..., Tensors], tensors: Tensors, size: int | None) -> Tensors:
    """Runs a model that takes only batches of `size`. The last batch is filled up with repeats."""
    # The size is tested first, because `len` would fix a symbolic batch during an export.
    if size is None or (count := len(tensors[0])) == size:
        return model(*tensors)
    order = torch.arange(count + -count % size).clamp(max=count - 1)
    parts = [model(*(tensor[chunk] for tensor in tensors)) for chunk in order.split(size)]
    return tuple(
        torch.cat(some)[:count] if all(x.shape[:1] == (size,) for x in some) else torch.cat([x.flatten() for x in some])
        for some in zip(*parts, strict=True)
    )
