"""Calls OpenVINO as its own users do. The function goes into reproducers as it is."""

from pathlib import Path
from typing import Any


def run_openvino(model: Path, inputs: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    import sys

    # Without this package, OpenVINO sends no usage event.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    if not hasattr(openvino, "Core"):  # The API moved to the top with 2023.1.
        openvino = __import__("openvino.runtime").runtime
    core = openvino.Core()
    graph = core.read_model(model)
    names = [node.get_friendly_name().rpartition("/sink_port_")[0] for node in graph.get_results()]
    # OpenVINO renames an input that feeds a node which it drops, such as Dropout.
    lost = (name for name in inputs if all(name not in port.names for port in graph.inputs))
    arrays = [inputs[min(port.names & inputs.keys(), default="") or next(lost)] for port in graph.inputs]
    config = {"INFERENCE_NUM_THREADS": settings["threads"]}
    if settings["options"].get("stock") != "true":
        graph.reshape({index: openvino.PartialShape([*array.shape]) for index, array in enumerate(arrays)})
        config |= {"INFERENCE_PRECISION_HINT": settings["options"].get("precision", "f32")}
        if "DYNAMIC_QUANTIZATION_GROUP_SIZE" in core.get_property("CPU", "SUPPORTED_PROPERTIES"):
            config |= {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
    config |= {
        name.partition(".")[2]: value for name, value in settings["options"].items() if name.startswith("property.")
    }
    return dict(zip(names, core.compile_model(graph, "CPU", config)(arrays).to_tuple(), strict=True))
