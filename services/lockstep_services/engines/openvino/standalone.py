"""Runs the exported model with OpenVINO alone."""

import functools
from collections.abc import Callable, Collection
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


def input_names(ports: Any, names: Collection[str]) -> list[str]:
    """Gives each input's name in the model. OpenVINO renames one that feeds a node which it drops, such as Dropout."""
    lost = (name for name in names if all(name not in port.names for port in ports))
    return [min(port.names & {*names}, default="") or next(lost) for port in ports]


def compile_model(model: Path, settings: dict[str, Any]) -> Any:
    openvino = import_openvino()
    core = _core()
    graph = core.read_model(model)
    # An IR's inputs go by the names of the model that it stood beside.
    for port, name in zip(graph.inputs, settings.get("inputs", ()), strict=False):
        port.get_tensor().set_names({name})
    shapes = settings["shapes"]
    named = zip(graph.inputs, input_names(graph.inputs, shapes), strict=True) if shapes else ()
    if sizes := {
        port: openvino.PartialShape(shapes[name]) for port, name in named if port.get_partial_shape().is_dynamic
    }:
        graph.reshape(sizes)
    # Older releases lack some properties, and with them what those switch off.
    known = core.get_property("CPU", "SUPPORTED_PROPERTIES")
    config = {key: value for key, value in settings["config"].items() if key in known}
    return core.compile_model(graph, "CPU", config | settings.get("properties", {}))


def load(folder: Path, settings: dict[str, Any]) -> Callable[[Any], dict[str, Any]]:
    compiled = compile_model(folder / settings["model"], settings)
    names = input_names(compiled.inputs, settings.get("inputs") or settings["onnx_inputs"])

    def call(inputs: Any) -> dict[str, Any]:
        arrays = {name: array.astype(str) if array.dtype == object else array for name, array in inputs.items()}
        results = compiled([arrays[name] for name in names])
        return dict(zip(settings["outputs"], results.to_tuple(), strict=True))

    return call
