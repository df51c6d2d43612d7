"""Finds each activation's quantization range. Only histograms are kept, so memory does not grow with the samples."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import Unsupported
from lockstep_services.tools.compression.rows import Rows
from lockstep_services.tools.compression.simulation import Simulation

_BINS = 2048
_THRESHOLD_STEP = 8


def _observe(simulation: Simulation, rows: Rows, observe: Callable[[str, Any], None]) -> None:
    simulation.quantization.observe = observe
    with torch.no_grad():
        for batch in rows.batches():
            simulation(*batch)
    simulation.quantization.observe = None


def percentile_share(counts: Array, percentile: float) -> float:
    """Returns the share of the histogram's width that holds `percentile` percent of the values."""
    return min(int(np.searchsorted(np.cumsum(counts), counts.sum() * percentile / 100)) + 1, len(counts)) / len(counts)


def least_divergent_share(counts: Array, levels: int) -> float:
    """Returns the share of the histogram's width that diverges least once clipped and merged into `levels`."""
    # A value that comes again and again, as an image's background does, loses nothing by rounding. Left as a
    # spike, it would pull the threshold down until it had a level to itself.
    neighbours = np.lib.stride_tricks.sliding_window_view(np.pad(counts, 4, "reflect"), 9)
    counts = np.minimum(counts, 2 * np.median(neighbours, axis=1) + 8)
    best = (math.inf, len(counts))
    for end in range(len(counts), 2 * levels - 1, -_THRESHOLD_STEP):
        clipped = counts[:end].copy()
        clipped[-1] += counts[end:].sum()
        level, is_used = np.arange(end) * levels // end, clipped > 0
        merged = np.bincount(level, counts[:end]) / np.maximum(np.bincount(level, is_used), 1)
        if is_used.any():
            p, q = clipped[is_used] / counts.sum(), np.maximum(merged[level][is_used], 1e-4) / counts.sum()
            best = min(best, (float((p * np.log(p / q)).sum()), end))
    return best[1] / len(counts)


def _global(simulation: Simulation, rows: Rows, scale: float) -> dict[str, list[float]]:
    ranges: dict[str, list[float]] = {}
    never_negative = {node.output[0] for node in simulation.onnx.graph.node if node.op_type == "Relu"}

    def set_range(name: str, _: Any) -> None:
        ranges[name] = [0.0 if name in never_negative else -scale, scale]

    _observe(simulation, rows, set_range)
    return ranges


def calibrate(simulation: Simulation, rows: Rows, settings: Mapping[str, Any]) -> dict[str, list[float]]:
    """Returns the lowest and highest value to represent for each tensor that may be quantized."""
    if settings["calibration"] == "global_scale":
        return _global(simulation, rows, settings["global_scale"])
    ranges: dict[str, list[float]] = {}
    counts: dict[str, Any] = {}

    def widen(name: str, x: Any) -> None:
        low, high = map(float, x.aminmax()) if x.numel() else (0.0, 0.0)
        if not math.isfinite(low + high):
            raise Unsupported(f"the tensor {name!r} holds NaN or infinity on the calibration data")
        known = ranges.get(name, [0.0, 0.0])
        ranges[name] = [min(known[0], low), max(known[1], high)]

    def count(name: str, x: Any) -> None:
        if largest := max(map(abs, ranges[name])):
            found = torch.histc(x.abs(), _BINS, 0, largest).double().numpy()
            # Zero is exact at every scale.
            found[0] = max(found[0] - float((x == 0).sum()), 0)
            counts[name] = counts.get(name, 0) + found

    _observe(simulation, rows, widen)
    if settings["calibration"] != "max":
        _observe(simulation, rows, count)
    for name, histogram in counts.items():
        low, high = ranges[name]
        if settings["calibration"] == "percentile":
            share = percentile_share(histogram, settings["percentile"])
        else:
            magnitude_bits = settings["activation_bits"] - 1 if low < 0 else settings["activation_bits"]
            share = least_divergent_share(histogram, 1 << magnitude_bits)
        ranges[name] = [max(low, -share * max(-low, high)), min(high, share * max(-low, high))]
    return ranges
