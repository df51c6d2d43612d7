"""Runs the exported model with ONNX Runtime alone."""

from pathlib import Path
from typing import Any


def load_libraries(*names: str) -> None:
    """Loads those of NVIDIA's libraries that pip has installed."""
    import ctypes
    import sysconfig

    for name in names:
        for library in Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/lib/lib{name}.so.*"):
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def import_onnxruntime() -> Any:
    import os

    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # The GPU build of 1.27.0 cannot be imported without it.
    load_libraries("cudart")
    import onnxruntime

    return onnxruntime


def load_cuda_libraries(ort: Any) -> None:
    # Each library needs those before it. Some releases look for them where only CUDA 12 has them.
    load_libraries("nvJitLink", "nvrtc", "cublasLt", "cublas", "cufft", "curand")
    if hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    else:  # This is a release before 1.21.
        load_libraries("cudnn", "cudnn_*")


def open_session(model: Path, settings: dict[str, Any], library: Path | None, *, profiling: bool = False) -> Any:
    ort = import_onnxruntime()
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


if __name__ == "__main__":
    # python run.py [INPUTS.npz [OUTPUTS.npz]]
    import ctypes
    import json
    import os
    import sys

    import numpy

    # The model was timed with these values of glibc's M_MMAP_THRESHOLD and M_TRIM_THRESHOLD.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(-3, 33554432)
        libc.mallopt(-1, 2146435072)
    here = Path(__file__).absolute().parent
    saved = json.loads((here / "model.json").read_text(encoding="utf-8"))
    os.environ.update(saved["environment"])
    outputs = run(here, saved, numpy.load(sys.argv[1] if len(sys.argv) > 1 else here / "inputs.npz"))
    for name, array in outputs.items():
        print(name, *((array.dtype, array.shape) if hasattr(array, "shape") else [array]))
    if len(sys.argv) > 2:
        numpy.savez(sys.argv[2], **outputs)
