"""Runs the exported model with ONNX Runtime alone."""

from pathlib import Path
from typing import Any


def load_cuda_libraries(ort: Any) -> None:
    """Loads the libraries that pip has installed. Releases before 1.21 have no call for that."""
    import ctypes
    import sysconfig

    if hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
        return
    # Each needs those before it.
    for name in ("nvJitLink", "cudart", "nvrtc", "cublasLt", "cublas", "cufft", "curand", "cudnn", "cudnn_*"):
        for library in Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/lib/lib{name}.so.*"):
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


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
        load_cuda_libraries(ort)
        providers = [("CUDAExecutionProvider", {"use_tf32": int(settings["tf32"])})]
    session = ort.InferenceSession(str(model), options, providers=providers)
    session.disable_fallback()
    return session


def run(folder: Path, settings: dict[str, Any], inputs: Any) -> dict[str, Any]:
    session = open_session(folder / settings["model"], settings, settings["library"] and folder / settings["library"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(inputs)), strict=True))
