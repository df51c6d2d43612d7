"""Runs the exported model with ONNX Runtime alone."""

from pathlib import Path
from typing import Any


def open_session(model: Path, settings: dict[str, Any], library: Path | None, *, profiling: bool = False) -> Any:
    import os

    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = settings["threads"]
    options.log_severity_level = 3
    options.enable_profiling = profiling
    if library:
        options.register_custom_ops_library(str(library))
    if not settings["optimize"]:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name, size in settings["dims"].items():
        options.add_free_dimension_override_by_name(name, size)
    providers: list[Any] = ["CPUExecutionProvider"]
    if settings["device"] == "cuda":
        if hasattr(ort, "preload_dlls"):  # finds the CUDA libraries that pip installed
            ort.preload_dlls()
        providers = [("CUDAExecutionProvider", {"use_tf32": int(settings["tf32"])})]
    session = ort.InferenceSession(str(model), options, providers=providers)
    session.disable_fallback()
    return session


def run(folder: Path, settings: dict[str, Any], inputs: Any) -> dict[str, Any]:
    session = open_session(folder / settings["model"], settings, settings["library"] and folder / settings["library"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(inputs)), strict=True))


if __name__ == "__main__":
    # python run.py [INPUTS.npz [OUTPUTS.npz]]
    import json
    import os
    import sys

    import numpy

    here = Path(__file__).absolute().parent
    saved = json.loads((here / "model.json").read_text(encoding="utf-8"))
    os.environ.update(saved["environment"])
    outputs = run(here, saved, numpy.load(sys.argv[1] if len(sys.argv) > 1 else here / "inputs.npz"))
    for name, array in outputs.items():
        print(name, array.dtype, array.shape)
    if len(sys.argv) > 2:
        numpy.savez(sys.argv[2], **outputs)
