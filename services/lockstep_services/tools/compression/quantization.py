"""Chooses which layers are quantized, and with which ranges."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

from lockstep_services.engine_api.adapter import Unsupported
from lockstep_services.tools.compression.calibration import calibrate
from lockstep_services.tools.compression.layers import Layer, matching, shared_quantized_tensors
from lockstep_services.tools.compression.measures import ReferenceOutputs
from lockstep_services.tools.compression.qdq import to_onnx
from lockstep_services.tools.compression.quant_params import Plan
from lockstep_services.tools.compression.rows import Rows
from lockstep_services.tools.compression.simulation import Simulation

# The sensitivity table runs the model once for each layer, on as many samples as this allows.
_SENSITIVITY_MACS = 2e11
_SCALE_FACTORS = (0.9, 0.75, 0.6, 0.4, 1.2)
# A smaller gain is as likely to be the luck of these samples.
_LEAST_GAIN = 0.99


def _within_budget(
    simulation: Simulation,
    chosen: list[Layer],
    errors: Mapping[Layer, float],
    budget: Mapping[str, Any],
    plan_for: Callable[[Collection[Layer]], Plan],
) -> list[Layer]:
    """Leaves in float the layers that add the most error for their size, while there is room in the file."""

    def size_with(some: Collection[Layer]) -> int:
        simulation.quantization.plan = plan_for(some)
        return to_onnx(simulation).ByteSize()

    whole, least = simulation.onnx.ByteSize(), size_with(chosen)
    limit = budget["amount"] * (whole if budget["is_share"] else 1)
    if (room := limit - least) < 0:
        raise Unsupported(
            f"the budget is {limit:,.0f} bytes, and quantizing gets no lower than {least:,}, {least / whole:.1%} of all"
        )
    # This is no less than it really takes to leave a layer in float, which also saves its scales and nodes.
    cost = {product.layer: product.weight.numel() * 3 for product in simulation.products()}
    kept = [layer for layer in chosen if layer not in cost]  # Attention has no weights.
    for layer in sorted((one for one in chosen if one in cost), key=lambda layer: -(errors[layer] ** 2) / cost[layer]):
        if cost[layer] <= room:
            room -= cost[layer]
        else:
            kept.append(layer)
    if not kept:
        raise Unsupported(f"the budget of {limit:,.0f} bytes has room for every layer in float")
    return kept


def _search_scales(
    simulation: Simulation, plan: Plan, reference: ReferenceOutputs, progress: Callable[[str], None]
) -> None:
    """Narrows or widens one range after another, where the model's output gains by it."""
    assert plan.ranges is not None
    inputs = (name for position in plan.layers for name in simulation.onnx.graph.node[position].input[:2])
    used = {plan.rounded.get(name, name) for name in (*inputs, *plan.rounded)}
    best, names = reference.error(simulation), [name for name in plan.ranges if name in used]
    for number, name in enumerate(names, 1):
        progress(f"gym, scale {number} of {len(names)}: error {best:.3g}")
        first = kept = plan.ranges[name]
        for factor in _SCALE_FACTORS:
            plan.ranges[name] = [end * factor for end in first]
            if (error := reference.error(simulation)) < best * _LEAST_GAIN:
                best, kept = error, plan.ranges[name]
        plan.ranges[name] = kept


def quantize(
    simulation: Simulation, rows: Rows, macs: int, settings: Mapping[str, Any], progress: Callable[[str], None]
) -> list[dict[str, Any]]:
    """Gives the simulation its plan. Returns the error when each layer alone is quantized."""
    graph, is_dynamic = simulation.onnx.graph, settings["dynamic"]
    layers = [layer for layer in simulation.layers if layer.kind == "dense" or not is_dynamic]
    if settings["attention"]:
        if not simulation.attention:
            raise Unsupported("--attention: it has no softmax between two products of activations")
        layers, simulation.quantization.observes_attention = [*layers, *simulation.attention], True
    skipped = [one for kind in ("conv", "dense") for one in matching(simulation.layers, kind, settings[f"skip_{kind}"])]
    if not (chosen := [layer for layer in layers if layer not in skipped]):
        kinds = "dense" if is_dynamic else "convolution or dense"
        left = "is left once the skipped ones, by default the first convolution, are out" if layers else "is there"
        raise Unsupported(f"no {kinds} layer with constant float32 weights {left}")
    progress("calibrating")
    ranges = None if is_dynamic else calibrate(simulation, rows, settings)

    def plan_for(some: Collection[Layer]) -> Plan:
        rounded, positions = shared_quantized_tensors(graph, some, layers), sorted(layer.position for layer in some)
        widths = settings["weight_bits"], settings["activation_bits"]
        return Plan(positions, rounded, copy.deepcopy(ranges), settings["weight_scale"], *widths)

    count = min(max(int(_SENSITIVITY_MACS / max(macs * len(layers), 1)), 2), rows.count)
    on_sample, errors = ReferenceOutputs(simulation, rows, count), {}
    on_all_rows = ReferenceOutputs(simulation, rows).require("the gym") if settings["gym"] else None
    for number, layer in enumerate(layers if on_sample.is_usable else (), 1):
        progress(f"sensitivity of layer {number} of {len(layers)}")
        simulation.quantization.plan = plan_for([layer])
        errors[layer] = on_sample.error(simulation)
    if settings["budget"]:
        on_sample.require("a budget")
        chosen = _within_budget(simulation, chosen, errors, settings["budget"], plan_for)
    plan = simulation.quantization.plan = plan_for(chosen)
    if on_all_rows and not is_dynamic:
        _search_scales(simulation, plan, on_all_rows, progress)
    return [
        {"name": x.names[0], "kind": x.kind, "index": x.number, "quantized": x in chosen}
        | {"rel_rms": errors.get(x), "samples": count}
        for x in layers
    ]


def unquantize(simulation: Simulation, returned: Collection[tuple[str, int]]) -> None:
    """Takes the layers of these kinds and numbers out of the plan. The ranges of all others stay as they are."""
    plan, layers = simulation.quantization.plan, [*simulation.layers, *simulation.attention]
    assert plan
    kept = [one for one in layers if one.position in plan.layers and (one.kind, one.number) not in returned]
    plan.layers = sorted(layer.position for layer in kept)
    plan.rounded = shared_quantized_tensors(simulation.onnx.graph, kept, simulation.layers)
