"""Runs models with OpenVINO's CPU plugin."""

import functools
import inspect
import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lockstep_services.engine_api import Array, Build, Job, Operator, Runner, Unavailable, Unsupported, refusing
from lockstep_services.engines.openvino.standalone import compile_model, import_openvino, input_names

openvino = import_openvino()

# The first run is slow, and these further ones keep it from dominating the means.
_PROFILE_WARM_UP = 10
_FIRST_YEAR = 2023
_TYPE_NAMES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}


def _config(job: Job) -> dict[str, Any]:
    # Left alone, it binds its threads to cores of its own choice, and uses fewer if the CPUs share cores.
    threads = {"INFERENCE_NUM_THREADS": job.threads, "ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
    if job.flag("stock"):
        return threads
    precision = job.options.get("precision", "f32")
    exact = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0", "KV_CACHE_PRECISION": precision}
    return {**threads, **exact, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}


def _shapes(job: Job) -> dict[str, list[int]]:
    """Returns each input's shape, with -1 for a size that stays symbolic."""
    free = job.free_axes
    return {
        name: [-1 if axis in free.get(name, ()) else size for axis, size in enumerate(array.shape)]
        for name, array in job.inputs.items()
    }


def _as_exported(job: Job) -> Job:
    """Returns the job with the options that its model was exported with, where it has none of its own."""
    if "export" not in job.settings:
        return job
    saved = json.loads(job.settings["export"])
    options = {f"property.{name}": value for name, value in saved.get("properties", {}).items()}
    if not job.options.keys() & {"stock", "precision"}:
        precision = saved["config"].get("INFERENCE_PRECISION_HINT")
        options |= {"precision": precision} if precision else {"stock": "true"}
    return replace(job, options={**options, **job.options})


def _cause(error: BaseException) -> str:
    """Returns a message without the chain of places in OpenVINO's source that comes before it."""
    lines = (line.strip(" \t-") for line in str(error).splitlines())
    noise = ("Exception from", "Check '", "FrontEnd API failed", "Model wasn't fully", "Summary:", "To facilitate")
    return " ".join([line for line in lines if line and not line.startswith(noise)][:3]) or str(error)


class _RequestRunner(Runner):
    """Runs a compiled model through one synchronous request."""

    def __init__(self, job: Job) -> None:
        job = _as_exported(job)
        self._model = job.model
        stock = job.flag("stock")
        shapes = {} if stock else _shapes(job)
        self._settings: dict[str, Any] = {"shapes": shapes, "config": _config(job)}
        given = {name.removeprefix("property."): x for name, x in job.options.items() if name.startswith("property.")}
        self._settings["properties"] = given
        if job.format != "onnx":
            self._settings["inputs"] = json.loads(job.settings["inputs"])
        else:
            self._settings["onnx_inputs"] = [*job.inputs]
        job.progress("compiling")
        with refusing("OpenVINO refuses the model"):
            try:
                self._compiled = compile_model(job.model, self._settings)
            except RuntimeError as error:
                raise RuntimeError(_cause(error)) from error
        config = self._settings["config"] | self._settings["properties"]
        # A model that 2023.0 has compiled does not say which it uses.
        says = "INFERENCE_PRECISION_HINT" in self._compiled.get_property("SUPPORTED_PROPERTIES")
        used = self._compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() if says else "f32"
        asked = config.get("INFERENCE_PRECISION_HINT", used)
        if used != asked:
            raise Unsupported(f"OpenVINO cannot compute in {_TYPE_NAMES.get(asked, asked)} on this CPU")
        properties = {f"property.{name}": value for name, value in self._settings["properties"].items()}
        self.build = Build({"stock": stock, "precision": used, **properties}, any_shape=stock, simulates_int8=False)
        self.build.free_sizes = True
        self.build.options |= {
            key: job.settings[key] for key in ("weights-precision", "quantize") if key in job.settings
        }
        self._request = self._compiled.create_infer_request()
        # A tensor may have several names, but each output's node is named after that output alone.
        nodes = (port.get_node().get_friendly_name() for port in self._compiled.outputs)
        self._settings["outputs"] = [name.rpartition("/sink_port_")[0] or name for name in nodes]
        if job.format != "onnx":
            self._settings["outputs"] = json.loads(job.settings["outputs"])
        self._ports = [*zip(self._compiled.inputs, input_names(self._compiled.inputs, job.inputs), strict=True)]
        self._inputs: dict[Any, Any] = {}
        # The subclass's own `infer` converts every output, which the other engines leave until after the timing.
        infer = super(openvino.InferRequest, self._request).infer  # type: ignore[misc]
        # The flag that shares the outputs came with 2023.1, and the one that leaves strings as bytes with 2023.3.
        taken = inspect.signature(self._request.infer).parameters
        flags = {"share_outputs": True, "decode_strings": False}
        self._infer = functools.partial(infer, {}, *(value for name, value in flags.items() if name in taken))
        self.build.threads = int(self._compiled.get_property("INFERENCE_NUM_THREADS"))

    def load(self, inputs: Mapping[str, Array]) -> None:
        self._bind(inputs, is_shared=False)

    def share(self, inputs: Mapping[str, Array]) -> bool:
        self._bind(inputs, is_shared=True)
        return True

    def _bind(self, inputs: Mapping[str, Array], *, is_shared: bool) -> None:
        for port, name in self._ports:
            array = np.asarray(inputs[name], order="C")
            array = array.astype(str) if array.dtype == object else array
            self._inputs[port] = tensor = openvino.Tensor(array, shared_memory=is_shared)
            self._request.set_tensor(port, tensor)

    def run(self) -> None:
        self._infer()

    def outputs(self) -> dict[str, Array]:
        return dict(zip(self._settings["outputs"], self._request.results.to_tuple(), strict=True))

    def profile(self, runs: int) -> list[Operator]:
        config = {**self._settings["config"], "PERF_COUNT": True}
        request = compile_model(self._model, {**self._settings, "config": config}).create_infer_request()
        for _ in range(runs + _PROFILE_WARM_UP):
            request.infer([*self._inputs.values()])
        # OpenVINO keeps each node's mean over all runs.
        ran = (one for one in request.profiling_info if one.status.name == "EXECUTED")
        return [Operator(one.node_name, one.node_type, one.real_time.total_seconds() * 1000) for one in ran] * runs

    def export(self, folder: Path) -> dict[str, object]:
        # The whole folder is copied because it holds the model's external data.
        shutil.copytree(self._model.parent, folder / "model")
        return {**self._settings, "model": f"model/{self._model.name}"}


def prepare(job: Job) -> Runner:
    if int(openvino.get_version()[:4]) < _FIRST_YEAR:
        raise Unavailable(f"Lockstep's adapter needs OpenVINO {_FIRST_YEAR} or later")
    return _RequestRunner(job)
