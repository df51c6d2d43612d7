"""Runs the exported model with OpenVINO alone."""

from pathlib import Path
from typing import Any


def compile_model(model: Path, settings: dict[str, Any]) -> Any:
    import os

    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    # An IR's inputs go by the names of the model that it stood beside.
    for port, name in zip(graph.inputs, settings.get("inputs", ()), strict=False):
        port.get_tensor().set_names({name})
    shapes = settings["shapes"]
    if open_inputs := [one for one in graph.inputs if shapes and one.get_partial_shape().is_dynamic]:
        graph.reshape({one: openvino.PartialShape(shapes[min(one.names & shapes.keys())]) for one in open_inputs})
    # Older releases lack some properties, and with them what those switch off.
    known = core.get_property("CPU", "SUPPORTED_PROPERTIES")
    config = {key: value for key, value in settings["config"].items() if key in known}
    return core.compile_model(graph, "CPU", config | settings.get("properties", {}))


def run(folder: Path, settings: dict[str, Any], inputs: Any) -> dict[str, Any]:
    compiled = compile_model(folder / settings["model"], settings)
    results = compiled({one: inputs[min(one.names & inputs.keys())] for one in compiled.inputs})
    return dict(zip(settings["outputs"], results.to_tuple(), strict=True))
