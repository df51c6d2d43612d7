"""Runs the exported model with ONNX Runtime alone."""

from collections.abc import Callable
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


def set_option(options: Any, name: str, value: str) -> None:
    if name.startswith("config."):
        options.add_session_config_entry(name.removeprefix("config."), value)
        return
    name = name.replace("-", "_")
    # The option's default tells its type, and an enumeration's members end in their plain names.
    kind = type(getattr(options, name))
    ending = {"disable": "DISABLE_ALL", "all": "ENABLE_ALL"}.get(value, value.upper())
    members = [member for key, member in getattr(kind, "__members__", {}).items() if key.endswith(ending)]
    setattr(options, name, members[0] if members else value == "true" if kind is bool else int(value))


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
    for name, value in settings.get("session", {}).items():
        set_option(options, name, value)
    for name, size in settings["dims"].items():
        options.add_free_dimension_override_by_name(name, size)
    providers: list[Any] = ["CPUExecutionProvider"]
    if settings["device"] == "cuda":
        load_cuda_libraries(ort)
        providers = [("CUDAExecutionProvider", {"use_tf32": int(settings["tf32"])})]
    session = ort.InferenceSession(str(model), options, providers=providers)
    session.disable_fallback()
    return session


def load(folder: Path, settings: dict[str, Any]) -> Callable[[Any], dict[str, Any]]:
    session = open_session(folder / settings["model"], settings, settings["library"] and folder / settings["library"])
    names = [output.name for output in session.get_outputs()]
    # A build of the user's own may have other names than the model that it stood beside.
    own = settings.get("own_names", {})

    def call(inputs: Any) -> dict[str, Any]:
        results = session.run(names, {own.get(name, name): array for name, array in inputs.items()})
        return dict(zip(settings.get("outputs", names), results, strict=True))

    return call
