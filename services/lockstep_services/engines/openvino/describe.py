"""Implements the `describe` transform for a model in OpenVINO's IR."""

import json
from pathlib import Path
from typing import Any

import openvino

from lockstep_services.engine_api.adapter import TransformJob, refusing
from lockstep_services.engine_api.signature import Input, write_signature


def _name(port: Any, default: str) -> str:
    """Picks among a tensor's names. That of its node comes from the original model, if it is one of them."""
    node = port.get_node().get_friendly_name().partition("/sink_port_")[0]
    return str(node if node in port.names else min(port.names, default=default))


def _input(port: Any, default: str) -> Input:
    dims = [size.get_length() if size.is_static else "" for size in port.get_partial_shape()]
    return Input(_name(port, default), port.get_element_type().to_dtype().name, dims)


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    with refusing(f"this OpenVINO cannot read it, with {job.source.stem}.bin beside it"):
        graph = openvino.Core().read_model(job.source)
        inputs = [_input(port, f"input_{index}") for index, port in enumerate(graph.inputs)]
    outputs = [_name(port, f"output_{index}") for index, port in enumerate(graph.outputs)]
    settings = {"inputs": json.dumps([one.name for one in inputs]), "outputs": json.dumps(outputs)}
    # OpenVINO's converter rounds weights to float16 unless it is told not to.
    widened = [node for node in graph.get_ops() if node.get_type_name() in ("Convert", "FakeQuantize")]
    sources = {
        (one.get_type_name(), one.input_value(0).get_node().get_type_name(), one.get_input_element_type(0))
        for one in widened
    }
    stored = {kind.get_type_name() for _, source, kind in sources if source == "Constant"}
    if any(name == "FakeQuantize" for name, _, _ in sources) or stored & {"i8", "u8", "i4", "u4"}:
        settings["weights-precision"] = "quantized"
    elif "f16" in stored:
        settings["weights-precision"] = "float16"
    return write_signature(job, inputs, outputs, [], settings)
