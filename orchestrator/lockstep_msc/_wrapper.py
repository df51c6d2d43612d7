"""Runs the compression pipeline with its tools in the user's own process."""

import contextlib
import hashlib
import inspect
import os
import re
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from lockstep._base.cache import STAGED, build_once, cache_root, fingerprint, is_built, staging_root
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.progress import Progress
from lockstep._engines.discovery import engine_named
from lockstep._models.exports import is_export
from lockstep._models.transforms import service_sources
from lockstep._onnx.model import load_model
from lockstep._render import wording
from lockstep._render.terminal import Terminal
from lockstep._runtime.pool import ServicePool
from lockstep._schema.compression import Compression
from lockstep._schema.files import new_report
from lockstep._schema.outcome import exit_code
from lockstep._schema.report import Report
from lockstep._workflows.compress import saving
from lockstep._workflows.compress.compiling import Compiler
from lockstep._workflows.compress.data import RowFile
from lockstep._workflows.compress.loss import TRAINED
from lockstep._workflows.compress.pipeline import Pipeline
from lockstep._workflows.compress.scoring import Infer, running, shared_batch
from lockstep_msc._calling import Convention
from lockstep_msc._config import read_config
from lockstep_msc._loading import load_data
from lockstep_proto._blobs import file_sha256
from lockstep_services.engine_api.adapter import Unsupported
from lockstep_services.engines.pytorch.onnx_export import export_for_any_batch
from lockstep_services.tools.compression.rows import Rows
from lockstep_services.tools.compression.simulation import Simulation
from lockstep_services.tools.compression.steps import CompressionSteps

_TOOLS = re.compile("torch|onnx|numpy", re.IGNORECASE)


@contextlib.contextmanager
def _errors(doing: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise UsageError(f"cannot {doing} the model: {error}") from error
    except BackendFailure as failure:
        raise RuntimeError(f"cannot {doing} the model: {failure.status}: {failure.message}") from failure


def _package_versions() -> list[str]:
    """Lists the user's own packages that the tools run on, the converter among them."""
    return sorted(f"{one.name}=={one.version}" for one in metadata.distributions() if _TOOLS.search(one.name or ""))


def _sha256(module: Any) -> str:
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        digest.update(name.encode() + tensor.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


class TorchWrapper:
    """Stands in for a model while it is compressed, trained, compiled and exported."""

    @staticmethod
    def create_config(
        inputs: Sequence[Any],
        outputs: Sequence[str],
        compile_type: str = "tvm",
        dataset: Mapping[str, Any] | None = None,
        tools: Sequence[Any] | None = None,
        verbose: str = "info",
        dynamic: bool = False,
        **options: Any,
    ) -> dict[str, Any]:
        """Returns the config for a wrapper. A wrong argument or option raises lockstep.UsageError.

        Args:
            inputs: A (name, shape, dtype) triple for each input, with the batch size that is compiled and timed.
            outputs: A name for each tensor that the model returns.
            compile_type: tvm, tvm-lockstep, torch, onnxruntime or megengine, optionally with backend options.
            dataset: Gives each `MSCStage` a dict {"loader": function}, optionally with a "max_batch" at which to stop.
                PREPARE calibrates. DISTILL trains, and defaults to PREPARE. TEST measures, and may yield
                (inputs, labels). Loaders may yield dicts by input name, tensors or tuples, and each is read once.
                The calibration samples are drawn from the start of PREPARE, from 16 times `calibration_samples`
                (1,024 by default).
            tools: Pairs of a `ToolType` and its settings, which are "default", or a dict with "options",
                "gym_configs": ["default"] or both. The options are the tool's flags of `lockstep compress`, spelt with
                underscores, as in {"budget": "macs=30%"}, {"skip_conv": [0, "head.*"]} or
                {"optimizer": "adam", "opt_config": {"lr": 1e-4}, "epochs": 3, "batch_size": 64}.
            verbose: info prints the stages, debug:1 to debug:3 also each tool's progress, and critical nothing.
            dynamic: This is accepted for MSC scripts. With or without it, calls take the signature of `forward`.
            **options: calibration_samples, launcher, threads, max_time (5 by default), min_accuracy, max_drop,
                max_error, min_speedup and export_inputs are as the flags of those names. MSC's skip_config,
                run_config, baseline_type and optimize_type are accepted and ignored.
        """
        config = {"inputs": inputs, "outputs": outputs, "compile_type": compile_type, "dataset": dataset or {}}
        arguments: dict[str, Any] = {**config, "tools": tools or [], "verbose": verbose, "dynamic": dynamic, **options}
        read_config(**arguments)
        return arguments

    def __init__(self, model: Any, config: Mapping[str, Any], workspace: str | os.PathLike[str] | None = None) -> None:
        """Wraps a model. Working files go into a folder inside `workspace`, by default the cache, until `close`."""
        self._model, self._config = model, read_config(**config)
        if not isinstance(model, torch.nn.Module):
            raise UsageError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        self._device = next((tensor.device for tensor in model.parameters()), torch.device("cpu"))
        self._progress = Progress(quiet=self._config.verbose in ("warn", "error", "critical"))
        self._cleanup = contextlib.ExitStack()
        weakref.finalize(self, self._cleanup.close)
        if workspace:
            Path(workspace).mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=STAGED, dir=workspace or staging_root())
        self._scratch = Path(self._cleanup.enter_context(scratch))
        self._services = ServicePool(self._config.settings, self._progress)
        self._cleanup.callback(self._services.close)
        # This is the compressed copy, from `optimize` on. It takes tensors by position.
        self._student: Any = None
        self._infer: Infer | None = None
        self.report: Report = new_report()

    @property
    def optimized(self) -> bool:
        return self._student is not None

    @property
    def compiled(self) -> bool:
        return self._infer is not None

    def _debug(self, message: str) -> None:
        if self._config.verbose.startswith("debug"):
            self._progress.say(message)

    def _run_tool(self, title: str, tool: str, settings: Mapping[str, Any], rows: RowFile, before: Path | None) -> Path:
        def run(folder: Path) -> None:
            self._progress.say(f"Running {title}")
            with _errors(tool):
                self._steps.run(tool, settings, Rows(rows.folder), before, folder)

        code = [torch.__version__, _package_versions(), service_sources(engine_named("pytorch"))]
        data = [file_sha256(path) for path in sorted(rows.folder.iterdir())]
        model = [self._pipeline.baseline.sha256, _sha256(self._convention.original), before and before.name]
        folder = cache_root() / "models" / f"step-{fingerprint(code, data, model, tool, settings)}"
        if is_built(folder):
            self._progress.say(f"Resuming: {title} was finished by an earlier run")
        return build_once(folder, run)

    def optimize(self) -> "TorchWrapper":
        """Runs the tools on a copy of the model as it is now. From here on, calls and training go to that copy."""
        if self.optimized:
            return self
        config, baseline, name = self._config, self._scratch / "baseline.onnx", type(self._model).__name__
        self._convention = convention = Convention(self._model, config)
        shapes = {one.name: one.shape for one in config.inputs}
        with torch.no_grad():
            export_for_any_batch(convention.original, convention.example, shapes, config.outputs, baseline)
        model = load_model(baseline)
        spec = config.spec.updated(name=name, source=name, shapes=shapes, batch_size=config.inputs[0].shape[0])
        record = self.report.compression = Compression(config=config.recipe.as_json())
        data = load_data(config, convention, spec, model, self._scratch / "loaded", self._services)
        self._pipeline = pipeline = Pipeline(spec, model, config.recipe, data, record, self._scratch)
        self._cleanup.callback(pipeline.scorer.close)
        self._steps = CompressionSteps(baseline, convention.original, [*config.outputs], self._debug)
        self._rows = Rows(pipeline.calibration.folder)
        with _errors("optimize"), contextlib.closing(self._services):
            pipeline.optimize(self._run_tool, self._services)
        record.stages[0].macs = self._steps.macs(self._rows)
        student = self._steps.restore(pipeline.folder, self._rows)[0] if pipeline.folder else self._steps.copy()
        self._student = student.to(self._device).train(self._model.training)
        self._measured = _sha256(self._student)
        return self

    def add_stage(self, name: str) -> "TorchWrapper":
        """Measures the model as it is now, as after one of your epochs, and adds it to the report.

        `compile` does this too if the weights have changed.
        """
        self._require_trainable()
        student, folder = self.optimize()._student, Path(tempfile.mkdtemp(dir=self._scratch))
        was_training = student.training
        try:
            self._steps.write_onnx(student.cpu().eval(), self._rows, folder)
        finally:
            student.to(self._device).train(was_training)
        with _errors("measure"), contextlib.closing(self._services):
            self._pipeline.measure(name, load_model(folder / "model.onnx"), self._services)
        self._measured = _sha256(self._student)
        return self

    def compile(self) -> "TorchWrapper":
        """Builds it for `compile_type`, checks and times it. From here on, calls go to the compiled model."""
        if self.compiled:
            return self
        if _sha256(self.optimize()._student) != self._measured:
            self.add_stage(TRAINED)
        config, report, pipeline, folder = self._config, self.report, self._pipeline, self._scratch / "export"
        report.cases = []
        shutil.rmtree(folder, ignore_errors=True)
        with _errors("compile"):
            compiler = Compiler(pipeline, config.settings, self._services)
            compiler.compile(report, [config.backend], config.min_speedup, folder)
            report.exit_code = exit_code(report)
            [case] = report.cases
            saving.fill(folder, pipeline.model, compiler, [config.backend], report)
            if (result := case.results[1]).status != "ok":
                raise BackendFailure(result.status, result.message or "")
            client = self._services.client_for(replace(config.backend, label=result.label))
            workload = compiler.workload
            session = running(workload.model, workload.input_sets[0], config.backend, client, pipeline.spec)
            self._infer = self._cleanup.enter_context(session)
        terminal = Terminal(Console(stderr=True, highlight=False, quiet=self._progress.is_quiet), verbose=True)
        terminal.show_compression(pipeline.record, [case])
        terminal.show_case(case)
        for problem in wording.problems(case):
            warnings.warn(f"lockstep: {problem}", stacklevel=2)
        return self

    def export(self, path: str | os.PathLike[str] = "msc_export") -> str:
        """Writes a folder, or a .tar.gz or .zip archive, that `lockstep run` opens, and returns its path."""
        saving.check_target(Path(path))
        try:
            self.compile()
        except RuntimeError as error:
            if not is_export(self._scratch / "export"):
                raise
            # The training must not be lost to an engine's refusal.
            warnings.warn(f"lockstep: the export has no compiled library: {error}", stacklevel=2)
        saving.save(self._scratch / "export", Path(path))
        return os.fspath(path)

    def close(self) -> None:
        """Ends the compiled model's service, and removes the working files. So does the end of the process."""
        self._cleanup.close()

    def __call__(self, *positional: Any, **named: Any) -> Any:
        if not self.optimized:
            if len(self._config.inputs) == 1 and [*named] == [self._config.inputs[0].name] and not self._config.dynamic:
                return self._model(*positional, *named.values())
            return self._model(*positional, **named)
        tensors = self._convention.tensors(positional, named)
        baseline, batch = self._pipeline.baseline, self._pipeline.batch_size
        is_fixed = isinstance((baseline.inputs[0].dims or (0,))[0], int)
        if not (self._infer or is_fixed or isinstance(self._student, Simulation)):
            return self._student.model(*tensors)
        self._convention.check_shapes(tensors)
        if (self._infer or is_fixed) and len(tensors[0]) != batch and not shared_batch(baseline):
            raise UsageError(f"not every output has a row for each sample, so the batch must be {batch}, as declared")
        if not self._infer:
            return self._convention.result(self._student(*tensors))
        with _errors("run"):
            outputs = self._infer(self._convention.arrays(tensors))
        device = tensors[0].device
        return self._convention.result([torch.tensor(outputs[name], device=device) for name in self._config.outputs])

    forward = __call__

    def _require_trainable(self) -> Any:
        if self.compiled:
            raise UsageError("the model is compiled, so it cannot be trained any more")
        return self._student if self.optimized else self._model

    def parameters(self) -> Iterator[Any]:
        """Yields the parameters. Make the optimizer after `optimize`, which replaces them."""
        yield from (self._student if self.optimized else self._model).parameters()

    def train(self, mode: bool = True) -> "TorchWrapper":
        if mode or not self.compiled:
            self._require_trainable().train(mode)
        return self

    def eval(self) -> "TorchWrapper":
        return self.train(False)

    def to(self, device: Any) -> "TorchWrapper":
        self._device = torch.device(device)
        (self._student if self.optimized else self._model).to(self._device)
        return self

    def cpu(self) -> "TorchWrapper":
        return self.to("cpu")

    def cuda(self, index: int | None = None) -> "TorchWrapper":
        return self.to(torch.device("cuda", index))

    def __getattr__(self, name: str) -> Any:
        """Passes on what the model has, such as zero_grad and state_dict."""
        if name.startswith("_"):
            raise AttributeError(name)
        owner = self._student if self.optimized and hasattr(self._student, name) else self._model
        if not inspect.ismethod(found := getattr(owner, name)):
            return found

        def method(*positional: Any, **named: Any) -> Any:
            result = found(*positional, **named)
            return self if result is owner else result  # Otherwise `model = model.float()` would unwrap it.

        return method
