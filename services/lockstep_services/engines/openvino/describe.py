"""Implements the `describe` transform for a model in OpenVINO's IR."""

import json
from pathlib import Path
from typing import Any

from lockstep_services.engine_api.adapter import TransformJob, refusing
from lockstep_services.engine_api.signature import Input, write_signature
from lockstep_services.engines.openvino.standalone import import_openvino


def _name(port: Any, default: str) -> str:
    """Picks among a tensor's names. That of its node comes from the original model, if it is one of them."""
    node = port.get_node().get_friendly_name().partition("/sink_port_")[0]
    return str(node if node in port.names else min(port.names, default=default))


def _input(port: Any, default: str) -> Input:
    dims = [size.get_length() if size.is_static else "" for size in port.get_partial_shape()]
    return Input(_name(port, default), port.get_element_type().to_dtype().name, dims)


def _is_constant(node: Any) -> bool:
    is_widened = node.get_type_name() == "Convert" and _is_constant(node.input_value(0).get_node())
    return bool(is_widened or node.get_type_name() == "Constant")


def _stored_as(node: Any) -> str:
    """Names the precision of the weights that a node widens, if it does."""
    if node.get_type_name() != "Convert" or not _is_constant(node):
        return ""
    kind = node.get_input_element_type(0).get_type_name()
    # Integers are weights if a zero point or a scale is applied to them. Others are masks or tables.
    users = (port.get_node() for port in node.output(0).get_target_inputs())
    scalings = (user for user in users if user.get_type_name() in ("Subtract", "Multiply"))
    is_scaled = any(all(_is_constant(one.get_node()) for one in user.input_values()) for user in scalings)
    return "float16" if kind == "f16" else "quantized" if kind in ("i8", "u8", "i4", "u4") and is_scaled else ""


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    with refusing(f"this OpenVINO cannot read it, with {job.source.stem}.bin beside it"):
        graph = import_openvino().Core().read_model(job.source)
        inputs = [_input(port, f"input_{index}") for index, port in enumerate(graph.inputs)]
    outputs = [_name(port, f"output_{index}") for index, port in enumerate(graph.outputs)]
    settings = {"inputs": json.dumps([one.name for one in inputs]), "outputs": json.dumps(outputs)}
    if any(node.get_type_name() == "FakeQuantize" for node in graph.get_ops()):
        settings["quantize"] = "true"
    # OpenVINO's converter rounds weights to float16 unless it is told not to.
    stored = {_stored_as(node) for node in graph.get_ops()}
    if coarsest := next((one for one in ("quantized", "float16") if one in stored), None):
        settings["weights-precision"] = coarsest
    return write_signature(job, inputs, outputs, [], settings)
