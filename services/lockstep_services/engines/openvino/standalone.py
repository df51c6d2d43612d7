"""Runs the exported model with OpenVINO alone."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any


def import_openvino() -> Any:
    import importlib
    import sys

    # Without this package, OpenVINO sends no usage event.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    # The API moved to the top with 2023.1.
    return openvino if hasattr(openvino, "Core") else importlib.import_module("openvino.runtime")


# In 2023.0, a compiled model does not keep its core alive.
@functools.cache
def _core() -> Any:
    return import_openvino().Core()


def name_inputs(graph: Any, names: list[str]) -> None:
    """Gives each input its name back. OpenVINO renames one that feeds a node which it drops, such as Dropout."""
    lost = (name for name in names if all(name not in port.names for port in graph.inputs))
    for port, name in zip([port for port in graph.inputs if port.names.isdisjoint(names)], lost, strict=False):
        port.get_tensor().add_names({name})


def compile_model(model: Path, settings: dict[str, Any]) -> Any:
    openvino = import_openvino()
    core = _core()
    graph = core.read_model(model)
    # An IR's inputs go by the names of the model that it stood beside.
    for port, name in zip(graph.inputs, settings.get("inputs", ()), strict=False):
        port.get_tensor().set_names({name})
    name_inputs(graph, settings.get("onnx_inputs", []))
    shapes = settings["shapes"]
    if open_inputs := [one for one in graph.inputs if shapes and one.get_partial_shape().is_dynamic]:
        graph.reshape({one: openvino.PartialShape(shapes[min(one.names & shapes.keys())]) for one in open_inputs})
    # Older releases lack some properties, and with them what those switch off.
    known = core.get_property("CPU", "SUPPORTED_PROPERTIES")
    config = {key: value for key, value in settings["config"].items() if key in known}
    return core.compile_model(graph, "CPU", config | settings.get("properties", {}))


def load(folder: Path, settings: dict[str, Any]) -> Callable[[Any], dict[str, Any]]:
    compiled = compile_model(folder / settings["model"], settings)

    def call(inputs: Any) -> dict[str, Any]:
        arrays = {name: array.astype(str) if array.dtype == object else array for name, array in inputs.items()}
        results = compiled({one: arrays[min(one.names & arrays.keys())] for one in compiled.inputs})
        return dict(zip(settings["outputs"], results.to_tuple(), strict=True))

    return call
