"""Calls ONNX Runtime as its own users do. The function goes into reproducers as it is."""

from pathlib import Path
from typing import Any


def run_onnxruntime(model: Path, inputs: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    import os

    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = settings["threads"]
    if settings["options"].get("optimize") == "false":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name, value in settings["options"].items():
        if name.startswith("config."):
            options.add_session_config_entry(name.partition(".")[2], value)
        elif hasattr(options, name := name.replace("-", "_")):
            kind = type(getattr(options, name))
            ending = {"disable": "DISABLE_ALL", "all": "ENABLE_ALL"}.get(value, value.upper())
            members = [member for key, member in getattr(kind, "__members__", {}).items() if key.endswith(ending)]
            setattr(options, name, members[0] if members else value == "true" if kind is bool else int(value))
    for name, size in settings["dims"].items() if settings["options"].get("stock") != "true" else ():
        options.add_free_dimension_override_by_name(name, size)
    session = ort.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))
