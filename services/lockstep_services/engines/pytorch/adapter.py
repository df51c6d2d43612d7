"""Runs models with PyTorch, eagerly or through one of its compilers."""

import abc
import contextlib
import gc
import importlib
import json
import platform
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, cast

import torch
from torch.utils._pytree import tree_flatten, tree_map

from lockstep_common.host import instruction_sets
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
from lockstep_services.engines.pytorch import native, optimising
from lockstep_services.engines.pytorch.decoder import NativeDecoder
from lockstep_services.engines.pytorch.selection import INFERENCE_MODE, optimise

_OPERATORS = ("aten::", "mkldnn::", "mkl::", "torchvision::")
_PACKAGE = "model.pt2"


@contextlib.contextmanager
def _making_tensors_on(device: str) -> Iterator[None]:
    """Puts the constants that the importer makes on the device. That slows every call, so no recording uses it."""
    with contextlib.nullcontext() if device == "cpu" else torch.device(device):
        yield


class _ModuleRunner(Runner):
    """Runs a PyTorch module. Its subclasses fill in the module and the names."""

    _module: Any
    _input_names: list[str]
    _output_names: list[str]

    def __init__(self, job: Job) -> None:
        self.build = Build(
            {"stock": job.flag("stock"), "compile": job.flag("compile")}, threads=torch.get_num_threads()
        )
        self._device, self._outputs = job.device, cast(Any, None)
        self._settings: dict[str, Any] = {
            "compile": job.flag("compile"),
            "dynamic": bool(job.requests),
            "device": job.device,
            "tf32": job.flag("tf32"),
        }
        self._package: Path | None = None
        if torch.version.cuda and job.device == "cpu":
            self.build.notes.append("this is a CUDA build, whose CPU libraries differ from conda-forge's CPU builds")

    @property
    def _is_channels_last(self) -> bool:
        return bool({"packed-conv", "packed-float16", "channels-last"} & {*self._settings.get("optimisations", ())})

    def _speed_up(self, job: Job, model: Any) -> None:
        """Applies what the job's options ask for."""
        model = self._in_precision(job, model)
        timed = json.loads(job.settings.get("timed_options", "{}"))
        if job.flag("compile"):
            self._compile(job)
        elif job.flag("aot"):
            self._compile_ahead(job)
        elif "optimisations" in timed:
            self._apply_steps(model, timed["optimisations"].split())
        elif not job.flag("stock"):
            self._settings["optimisations"] = optimise(job, model, self._examples(job), self.build)

    def _examples(self, job: Job) -> list[list[Any]]:
        """Returns the tensors of a request of the middle size, and then of the smallest and the largest."""
        if not job.requests:
            return [self._inputs]
        return [self._tensors(job.requests[index]) for index in (len(job.requests) // 2, 0, -1)]

    def _tensors(self, inputs: Mapping[str, Array]) -> list[Any]:
        return [torch.tensor(inputs[name], device=self._device) for name in self._input_names]

    def _in_precision(self, job: Job, model: Any) -> Any:
        """Returns the model as it is to run. The last run was one in the model's own types."""
        if (precision := job.options.get("precision", "f32")) == "f32":
            return model
        if job.format == "aoti":
            raise Unsupported("a package that is compiled already has its precision built in")
        tensors = (one for one in tree_flatten(self._outputs)[0] if isinstance(one, torch.Tensor))
        dtypes = [str(one.dtype).removeprefix("torch.") for one in tensors]
        self._settings |= {"precision": precision, "dtypes": dtypes}
        self.build.options["precision"] = precision
        self._module = optimising.Autocast(model, self._inputs, precision, dtypes, job.device)
        return self._module

    def _apply_steps(self, model: Any, steps: list[str]) -> None:
        optimising.apply(model, self._inputs, steps if isinstance(model, torch.nn.Module) else [])
        if "inference-mode" in steps:
            INFERENCE_MODE.enter_context(torch.inference_mode())
        self._settings["optimisations"] = steps
        self.build.options["optimisations"] = " ".join(steps)

    def _compile_ahead(self, job: Job) -> None:
        if not hasattr(importlib.import_module("torch._inductor"), "aoti_compile_and_package"):
            raise Unsupported("this PyTorch has no AOTInductor packages, which came with 2.6")

        def build(folder: Path) -> None:
            job.progress("compiling")
            with refusing("torch.export cannot capture the model"):
                program = torch.export.export(native.Flattened(self._module), tuple(self._inputs), strict=False)
            settings = {"freezing": True, "compile_threads": 1}
            torch._inductor.aoti_compile_and_package(
                program, package_path=str(folder / _PACKAGE), inductor_configs=settings
            )

        folder, self.build.cached = job.cached("package", build)
        self._package = folder / _PACKAGE
        self._module = native.Model(self._package, "aoti", {}, job.device)
        self.build.options["aot"] = True

    def outputs(self) -> dict[str, Array]:
        return {
            name: one.cpu().numpy() if isinstance(one, torch.Tensor) else one for name, one in self._named_outputs()
        }

    def _named_outputs(self) -> Iterator[tuple[str, Any]]:
        return zip(self._output_names, native.named_outputs(self._outputs).values(), strict=True)

    def export(self, folder: Path) -> dict[str, object]:
        if self._package:
            shutil.copy(self._package, folder)
            saved: dict[str, object] = {"native": {"file": _PACKAGE, "format": "aoti", "settings": {}}}
            saved["cpu"] = {"architecture": platform.machine(), "features": instruction_sets()}
        else:
            saved = self._export_model(folder)
        for module in (native, optimising):
            shutil.copy(str(module.__file__), folder)
        return {"inputs": self._input_names, "outputs": self._output_names, **saved, **self._settings}

    @abc.abstractmethod
    def _export_model(self, folder: Path) -> dict[str, object]: ...

    def _compile(self, job: Job) -> None:
        import torch._inductor.config as inductor

        job.progress("compiling")
        inductor.freezing = True
        # A pool of compilers would live on beside the timed calls.
        inductor.compile_threads = 1
        self._module = torch.compile(self._module, dynamic=bool(job.requests))
        self.run()
        _, self.build.cached = job.cached("compiled-once", lambda _: None)

    def load(self, inputs: Mapping[str, Array]) -> None:
        self._inputs = self._tensors(inputs)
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
                found.append(Operator(event.name, re.sub("^[a-z]+::_?|[:#].*", "", event.name).strip(), micros / 1000))
        return found


class _ImportedRunner(_ModuleRunner):
    """Runs an ONNX model."""

    def __init__(self, job: Job) -> None:
        from lockstep_services.engines.pytorch.dtypes import has_dtype
        from lockstep_services.engines.pytorch.importer import ImportedModel, NodeError
        from lockstep_services.engines.pytorch.recording import NotRecordable, record
        from lockstep_services.engines.pytorch.symbolic import TRANSLATIONS

        if job.requests and job.flag("compile"):
            raise Unsupported("torch.compile cannot follow the sizes that an ONNX graph computes")
        super().__init__(job)
        self.build.free_sizes = bool(job.requests)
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
                imported = ImportedModel(model, translations=TRANSLATIONS if job.requests else None)
            self._module = imported if job.device == "cpu" else _making_tensors_on(job.device)(imported)
            # The first run settles how each node is translated.
            self.run()
            if not job.flag("stock"):
                with _making_tensors_on(job.device):
                    recorded = record(imported, self._inputs)
                    self._check_sizes(job, model, imported, recorded)
                self._recorded, self._module = recorded, recorded.forward
        except NotRecordable as reason:
            self.build.notes.append(f"its time includes the importer's interpreter, because {reason}")
            self.build.fallbacks.append("recording")
        except NodeError as error:
            raise Unsupported(str(error)) from error
        if imported.converted:
            version = metadata.version("onnx2pytorch")
            self.build.notes.append(f"onnx2pytorch {version} translated {', '.join(sorted(imported.converted))}")
        if job.flag("aot") and self._recorded is None:
            raise Unsupported("AOTInductor needs calls that do not depend on the data")
        buffers = self._recorded.named_buffers(remove_duplicate=False) if self._recorded else ()
        # An export holds the weights in the model's own types, and narrows them as it loads.
        self._weight_dtypes = {name: one.dtype for name, one in buffers}
        self._speed_up(job, self._recorded or self._module)
        if self._is_channels_last:
            # The other engines pay for giving their outputs in the usual layout.
            forward = self._module
            self._module = lambda *tensors: tree_map(torch.Tensor.contiguous, forward(*tensors))

    def _check_sizes(self, job: Job, model: Any, imported: Any, recorded: Any) -> None:
        from lockstep_services.engines.pytorch.symbolic import check_any_size

        if job.requests:
            job.cached("any-size", lambda _: check_any_size(model, imported, recorded, self._examples(job)))

    def _named_outputs(self) -> Iterator[tuple[str, Any]]:
        # An output may be a sequence of tensors.
        is_alone = len(self._output_names) == 1 and not self._package
        return zip(self._output_names, [self._outputs] if is_alone else self._outputs, strict=True)

    def _export_model(self, folder: Path) -> dict[str, object]:
        from lockstep_services.engines.pytorch.recording import source_of

        if self._recorded is None:
            raise Unsupported("it runs in the importer's interpreter, which an export would need too")
        (folder / "model.py").write_text(source_of(self._recorded), encoding="utf-8")
        weights = {name: optimising.unpacked(one) for name, one in self._recorded.named_buffers(remove_duplicate=False)}
        narrowed = (name for name, one in weights.items() if one.dtype != self._weight_dtypes.get(name, one.dtype))
        torch.save(weights | {name: weights[name].float() for name in narrowed}, folder / "weights.pt")
        return {}


class _NativeRunner(_ModuleRunner):
    """Runs a model in one of PyTorch's own formats."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._job = job
        self._input_names = json.loads(job.settings["inputs"])
        self._output_names = json.loads(job.settings["outputs"])
        compiles = job.flag("compile") or job.flag("aot")
        if compiles and job.format in ("torchscript", "aoti"):
            raise Unsupported("PyTorch's compilers take neither TorchScript nor a package that is compiled already")
        with refusing("PyTorch cannot load the model"):
            self._module = model = native.Model(job.model, job.format, job.settings, job.device)
        self.build.any_shape = self._is_eager = not compiles and job.format not in ("aoti", "recording")
        is_symbolic = json.loads(job.settings.get("export", "{}")).get("free_axes")
        self.build.free_sizes = bool(job.requests and (is_symbolic or job.format not in ("aoti", "recording")))
        self.load(job.inputs)
        self.run()
        if any(tensor._version for tensor in self._inputs):
            model.register_forward_pre_hook(lambda _, tensors: tuple(tensor.clone() for tensor in tensors))
            self.build.notes.append("the model writes into its inputs, so its time includes copying them")
            self.load(job.inputs)
        # A build that stands in for the model is timed as it ships.
        if "own_inputs" in job.settings and not compiles:
            self._apply_steps(self._in_precision(job, model), json.loads(job.settings.get("steps", "[]")))
        else:
            self._speed_up(job, model)
            # At another shape, a `view` may not suit the new layout, or the model may take another path.
            self.build.any_shape &= {*self._settings.get("optimisations", ())} <= {"packed-linear", "inference-mode"}

    def _export_model(self, folder: Path) -> dict[str, object]:
        job = self._job
        shutil.copytree(job.model.parent, folder / "model", ignore=shutil.ignore_patterns("__pycache__"))
        saved = {"file": f"model/{job.model.name}", "format": job.format, "settings": dict(job.settings)}
        return {"native": saved, **({"free_axes": "all"} if self._is_eager else {})}


def _of_export(job: Job) -> Job:
    """Returns the job that runs an export's model as the export does, unless options say otherwise."""
    saved = json.loads(job.model.read_text(encoding="utf-8"))
    model = saved.get("native", {"file": "model.py", "format": "recording", "settings": {}})
    options = {"tf32": str(saved["tf32"]).lower(), "precision": saved.get("precision", "f32"), **job.options}
    settings = {**model["settings"], **job.settings}
    if not job.options.keys() & {"stock", "compile", "aot"}:
        options["compile"] = str(saved["compile"]).lower()
        settings["steps"] = json.dumps(saved.get("optimisations", []))
    return replace(
        job, model=job.model.parent / model["file"], format=model["format"], settings=settings, options=options
    )


def _set_up(job: Job) -> None:
    INFERENCE_MODE.close()
    if job.device == "cuda":
        if not torch.cuda.is_available():
            raise Unavailable("this build of PyTorch cannot use the GPU: does the driver suit its CUDA version?")
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = job.flag("tf32")
        torch.backends.cudnn.benchmark = not job.flag("stock")
    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)


def prepare(job: Job) -> Runner:
    job = _of_export(job) if job.format == "export" else job
    _set_up(job)
    if job.requests and job.flag("aot"):
        raise Unsupported("a package is compiled for one shape")
    if "processor" in job.settings:
        from lockstep_services.engines.pytorch.processors import ProcessorRunner

        return ProcessorRunner(job)
    runner = _ImportedRunner(job) if job.format == "onnx" else _NativeRunner(job)
    if job.device == "cuda":  # What importing and optimising have freed would count as the model's memory.
        gc.collect()
        torch.cuda.empty_cache()
    return runner


def prepare_decoder(job: Job) -> NativeDecoder:
    _set_up(job)
    return NativeDecoder(job)
