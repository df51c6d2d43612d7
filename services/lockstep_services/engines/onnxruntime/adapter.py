"""Runs models with ONNX Runtime, on its CPU or CUDA provider."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lockstep_services.engine_api import Array, Build, Job, Operator, Runner, Unavailable, Unsupported, refusing
from lockstep_services.engine_api.adapter import OptimiserError, last_line
from lockstep_services.engines.onnxruntime.standalone import import_onnxruntime, open_session

ort = import_onnxruntime()

# All other options are the session's.
_OWN_OPTIONS = ("stock", "optimize", "custom-op-lib", "tf32")
# These are two ways to set one thing.
_LEVELS = ("optimize", "graph-optimization-level")


def _as_exported(job: Job) -> Job:
    """Returns the job with the options that its model was exported with, where it has none of its own."""
    if "export" not in job.settings:
        return job
    saved = json.loads(job.settings["export"])
    flags = {"optimize": saved["optimize"], "tf32": saved["tf32"], "stock": saved.get("stock", False)}
    options = {name: str(value).lower() for name, value in flags.items()} | saved.get("session", {})
    if job.options.keys() & {*_LEVELS}:
        options = {name: value for name, value in options.items() if name not in _LEVELS}
    library = {"custom-op-lib": job.model.with_name(saved["library"])} if saved["library"] else {}
    return replace(job, options={**options, **job.options}, files={**library, **job.files})


class _SessionRunner(Runner):
    """Runs a model in an inference session on the CPU."""

    def __init__(self, job: Job) -> None:
        job = _as_exported(job)
        stock = job.flag("stock")
        optimize = job.flag("optimize", True) and job.options.get("graph-optimization-level") != "disable"
        self.build = Build({**job.options, "stock": stock, "optimize": optimize}, any_shape=stock or not job.dims)
        self.build.options.pop("tf32", None)
        self.build.free_sizes = True
        # It is the CPU provider's optimiser that joins such nodes into integer kernels.
        self.build.simulates_int8 = not optimize or job.device != "cpu"
        self._model, self._library = job.model, job.files.get("custom-op-lib")
        # The other engines compile for fixed shapes, so this one may know them too.
        self._settings: dict[str, Any] = {"optimize": optimize, "dims": {} if stock else dict(job.dims)}
        self._settings |= {"stock": stock, "threads": job.threads, "device": job.device, "tf32": job.flag("tf32")}
        self._settings["session"] = {name: value for name, value in job.options.items() if name not in _OWN_OPTIONS}
        try:
            with refusing("ONNX Runtime refuses the model"):
                self._session = open_session(job.model, self._settings, self._library)
        except Unsupported as refusal:
            if optimize and self._runs_unoptimised(job):
                cause = last_line(refusal.__cause__ or refusal)
                raise OptimiserError(f"ONNX Runtime runs the model only with optimize=false: {cause}") from refusal
            raise
        self.build.threads = self._session.get_session_options().intra_op_num_threads
        self._names = [output.name for output in self._session.get_outputs()]
        if job.format != "onnx":
            own = [one.name for one in self._session.get_inputs()]
            self._settings["own_names"] = dict(zip(json.loads(job.settings["inputs"]), own, strict=True))
            self._settings["outputs"] = json.loads(job.settings["outputs"])
        self._inputs: dict[str, Array] = {}
        self._outputs: list[Any] = []

    def _runs_unoptimised(self, job: Job) -> bool:
        """Runs the model too, since the optimiser may only have been the first to see that the shapes do not fit."""
        try:
            session = open_session(job.model, {**self._settings, "optimize": False, "session": {}}, self._library)
            session.run(None, {name: np.asarray(array, order="C") for name, array in job.inputs.items()})
        except Exception:
            return False
        return True

    def load(self, inputs: Mapping[str, Array]) -> None:
        # The CPU provider reads NumPy's memory in place.
        own = self._settings.get("own_names", {})
        self._inputs = {own.get(name, name): np.asarray(array, order="C") for name, array in inputs.items()}

    def share(self, inputs: Mapping[str, Array]) -> bool:
        self.load(inputs)
        return bool(self._settings["device"] == "cpu")

    def run(self) -> None:
        self._outputs = self._session.run(self._names, self._inputs)

    def outputs(self) -> dict[str, Array]:
        return dict(zip(self._settings.get("outputs", self._names), self._outputs, strict=True))

    def profile(self, runs: int) -> list[Operator]:
        session = open_session(self._model, self._settings, self._library, profiling=True)
        for _ in range(runs + 1):
            session.run(self._names, self._inputs)
        events = json.loads(Path(session.end_profiling()).read_text(encoding="utf-8"))
        warm = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
        return [
            Operator(event["name"].removesuffix("_kernel_time"), event["args"]["op_name"], event["dur"] / 1000)
            for event in events
            if event["name"].endswith("_kernel_time") and event["ts"] >= warm
        ]

    def export(self, folder: Path) -> dict[str, object]:
        # The whole folder is copied because it holds the model's external data.
        shutil.copytree(self._model.parent, folder / "model")
        library = self._library and Path(shutil.copy(self._library, folder)).name
        return {**self._settings, "model": f"model/{self._model.name}", "library": library}


class _CudaSessionRunner(_SessionRunner):
    """Keeps inputs and outputs on the GPU, as the other engines do."""

    def __init__(self, job: Job) -> None:
        if "CUDAExecutionProvider" not in ort.get_available_providers():
            raise Unavailable("this build of ONNX Runtime has no CUDA provider")
        super().__init__(job)
        if self._session.get_providers()[0] != "CUDAExecutionProvider":
            raise Unavailable("ONNX Runtime's CUDA provider does not load: does the driver suit its CUDA version?")
        self._binding = self._session.io_binding()

    def load(self, inputs: Mapping[str, Array]) -> None:
        super().load(inputs)
        self._on_gpu = {
            name: ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0) for name, array in self._inputs.items()
        }
        for name, value in self._on_gpu.items():
            self._binding.bind_ortvalue_input(name, value)
        for name in self._names:
            self._binding.bind_output(name, "cuda", 0)
        self._binding.synchronize_inputs()

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()

    def outputs(self) -> dict[str, Array]:
        self._outputs = self._binding.copy_outputs_to_cpu()
        return super().outputs()

    def profile(self, runs: int) -> list[Operator]:
        raise Unsupported("on a GPU, ONNX Runtime's profiler times only the launches of its kernels")


def prepare(job: Job) -> Runner:
    ort.disable_telemetry_events()
    return _CudaSessionRunner(job) if job.device == "cuda" else _SessionRunner(job)
