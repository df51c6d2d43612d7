"""Runs models with PyTorch, eagerly or under torch.compile."""

import contextlib
import json
import re
import shutil
import textwrap
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, cast

import torch

from lockstep_services.engine_api import (
    Array,
    Build,
    Job,
    Operator,
    Runner,
    Unavailable,
    Unsupported,
    load_with_shapes,
    refusing,
)
from lockstep_services.engines.pytorch import native
from lockstep_services.engines.pytorch.decoder import NativeDecoder

_OPERATORS = ("aten::", "mkldnn::", "mkl::", "torchvision::")


@contextlib.contextmanager
def _making_tensors_on(device: str) -> Iterator[None]:
    """Puts the constants that the importer makes on the device. That slows every call, so no recording uses it."""
    with contextlib.nullcontext() if device == "cpu" else torch.device(device):
        yield


class _ModuleRunner(Runner):
    """Runs a PyTorch module. Its subclasses fill in the module and the names."""

    _module: Any
    _input_names: list[str]

    def __init__(self, job: Job) -> None:
        self.build = Build({"stock": job.flag("stock"), "compile": job.flag("compile")})
        self._device, self._outputs = job.device, cast(Any, None)
        self._settings = {"compile": job.flag("compile"), "device": job.device, "tf32": job.flag("tf32")}
        if torch.version.cuda and job.device == "cpu":
            self.build.notes.append("this is a CUDA build, whose CPU libraries differ from conda-forge's CPU builds")

    def _compile(self, job: Job) -> None:
        import torch._inductor.config as inductor

        job.progress("compiling")
        inductor.freezing = True
        # A pool of compilers would live on beside the timed calls.
        inductor.compile_threads = 1
        self._module = torch.compile(self._module, dynamic=False)
        self.run()
        _, self.build.cached = job.cached("compiled-once", lambda _: None)

    def load(self, inputs: Mapping[str, Array]) -> None:
        self._inputs = [torch.tensor(inputs[name], device=self._device) for name in self._input_names]
        if self._device == "cuda":
            torch.cuda.synchronize()

    def share(self, inputs: Mapping[str, Array]) -> bool:
        if self._device == "cpu":
            self._inputs = [torch.from_numpy(inputs[name]) for name in self._input_names]
        return self._device == "cpu"

    def run(self) -> None:
        # With the last result freed first, the next one takes its place in the cache.
        self._outputs = None
        self._outputs = self._module(*self._inputs)
        if self._device == "cuda":
            torch.cuda.synchronize()

    def profile(self, runs: int) -> list[Operator]:
        """Returns each call that the model makes. A call's time includes the calls that it makes in turn."""
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, kinds.CUDA] if self._device == "cuda" else [kinds.CPU]
        with torch.profiler.profile(activities=activities) as profiler:
            for _ in range(runs):
                self.run()
        found = []
        for event in profiler.events():
            parent = event.cpu_parent
            if event.device_type.name == "CPU" and (parent is None or not parent.name.startswith(_OPERATORS)):
                is_operator = event.name.startswith(_OPERATORS)
                if self._device == "cpu":
                    micros = event.cpu_time_total if is_operator else event.self_cpu_time_total
                else:
                    micros = event.device_time_total if is_operator else 0
                found.append(Operator(event.name, re.sub("^aten::|[:#].*", "", event.name).strip(), micros / 1000))
        return found


class _ImportedRunner(_ModuleRunner):
    """Runs an ONNX model."""

    def __init__(self, job: Job) -> None:
        from lockstep_services.engines.pytorch.dtypes import has_dtype
        from lockstep_services.engines.pytorch.importer import ImportedModel, NodeError
        from lockstep_services.engines.pytorch.recording import NotRecordable, record

        super().__init__(job)
        self.build.converter = "Lockstep's ONNX importer"
        model = load_with_shapes(job)
        self._input_names = [value.name for value in model.graph.input]
        self._output_names = [value.name for value in model.graph.output]
        job.progress("importing")
        self._recorded: Any = None
        for name, array in job.inputs.items():
            if not has_dtype(array.dtype.name):
                raise Unsupported(f"input {name!r}: PyTorch does not compute in {array.dtype.name}")
        self.load(job.inputs)
        try:
            with _making_tensors_on(job.device):
                imported = ImportedModel(model)
            self._module = imported if job.device == "cpu" else _making_tensors_on(job.device)(imported)
            # The first run settles how each node is translated.
            self.run()
            if not job.flag("stock"):
                with _making_tensors_on(job.device):
                    self._recorded = record(imported, self._inputs)
                self._module = self._recorded.forward
        except NotRecordable as reason:
            self.build.notes.append(f"its time includes the importer's interpreter, because {reason}")
            self.build.fallbacks.append("recording")
        except NodeError as error:
            raise Unsupported(str(error)) from error
        if imported.converted:
            version = metadata.version("onnx2pytorch")
            self.build.notes.append(f"onnx2pytorch {version} translated {', '.join(sorted(imported.converted))}")
        if job.flag("compile"):
            self._compile(job)

    def outputs(self) -> dict[str, Array]:
        values = [self._outputs] if len(self._output_names) == 1 else self._outputs
        arrays = [value.cpu().numpy() if isinstance(value, torch.Tensor) else value for value in values]
        return dict(zip(self._output_names, arrays, strict=True))

    def export(self, folder: Path) -> dict[str, object]:
        if self._recorded is None:
            raise Unsupported("it runs in the importer's interpreter, which an export would need too")
        code = textwrap.indent(self._recorded.code.strip(), "    ")
        header = "import operator\nfrom math import inf, nan\n\nimport torch\nfrom torch import device\n\n\n"
        (folder / "model.py").write_text(f"{header}class Model(torch.nn.Module):\n{code}\n", encoding="utf-8")
        torch.save(dict(self._recorded.named_buffers(remove_duplicate=False)), folder / "weights.pt")
        return {"inputs": self._input_names, "outputs": self._output_names, **self._settings}


class _NativeRunner(_ModuleRunner):
    """Runs a model in one of PyTorch's own formats."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._job, self._input_names = job, json.loads(job.settings["inputs"])
        if job.flag("compile") and job.format == "torchscript":
            raise Unsupported("torch.compile does not take TorchScript")
        with refusing("PyTorch cannot load the model"):
            self._module = model = native.Model(job.model, job.format, job.settings, job.device)
        self.build.any_shape = not job.flag("compile")
        self.load(job.inputs)
        self.run()
        if any(tensor._version for tensor in self._inputs):
            self._module = lambda *tensors: model(*(tensor.clone() for tensor in tensors))
            self.build.notes.append("the model writes into its inputs, so its time includes copying them")
        if job.flag("compile"):
            self.load(job.inputs)
            self._compile(job)

    def outputs(self) -> dict[str, Array]:
        tensors = zip(
            json.loads(self._job.settings["outputs"]), native.named_outputs(self._outputs).values(), strict=True
        )
        return {name: tensor.cpu().numpy() for name, tensor in tensors}

    def export(self, folder: Path) -> dict[str, object]:
        job = self._job
        shutil.copytree(job.model.parent, folder / "model", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(native.__file__, folder)
        saved = {"file": f"model/{job.model.name}", "format": job.format, "settings": dict(job.settings)}
        return {
            "inputs": self._input_names,
            "outputs": json.loads(job.settings["outputs"]),
            "native": saved,
            **self._settings,
        }


def _set_up(job: Job) -> None:
    if job.device == "cuda":
        if not torch.cuda.is_available():
            raise Unavailable("this build of PyTorch cannot use the GPU: does the driver suit its CUDA version?")
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = job.flag("tf32")
        torch.backends.cudnn.benchmark = not job.flag("stock")
    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)


def prepare(job: Job) -> Runner:
    _set_up(job)
    return _ImportedRunner(job) if job.format == "onnx" else _NativeRunner(job)


def prepare_decoder(job: Job) -> NativeDecoder:
    _set_up(job)
    return NativeDecoder(job)
