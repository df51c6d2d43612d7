"""Turns the flags of `compress` into a recipe, runs its pipeline and saves the export."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep._base.cache import scratch_folder
from lockstep._base.diagnostics import Diagnostic
from lockstep._base.errors import UsageError
from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec, Request
from lockstep._config.values import FUNCTION_IN_FILE
from lockstep._engines.backends import on_device, parse_backends
from lockstep._models.exports import MANIFEST
from lockstep._models.fetching import fetch_model
from lockstep._models.hub import Offline
from lockstep._models.sources import format_of
from lockstep._onnx.model import Model, load_model
from lockstep._onnx.picking import pick_outputs
from lockstep._output.folders import check_part, writing
from lockstep._output.reports import RunFolder, reporting
from lockstep._render.sentences import add
from lockstep._runtime.pool import ServicePool
from lockstep._schema.compression import Compression
from lockstep._schema.outcome import exit_code
from lockstep._schema.report import Report
from lockstep._workflows.compress import saving
from lockstep._workflows.compress.compiling import Compiler
from lockstep._workflows.compress.data import Dataset
from lockstep._workflows.compress.flags import read_flags
from lockstep._workflows.compress.pipeline import Data, Pipeline
from lockstep._workflows.compress.remote_tools import remote_tools
from lockstep._workflows.run import case_for, outputs_folder


def _load(
    spec: CaseSpec, paths: Mapping[str, Sequence[Path]], services: ServicePool, record: Compression
) -> tuple[Model, Data]:
    unlabelled = spec.updated(labels=None, metric=None, min_accuracy=None, max_drop=None)
    probe = unlabelled.updated(sources=tuple(next(filter(None, paths.values()), ())), any_batch=True)
    # With a batch size, arrays are taken as rows and not as one batch.
    if format_of(spec.model.source) != "onnx" and probe.inputs.sources:
        probe = probe.updated(batch_size=spec.inputs.shape.batch_size or 1)
    try:
        source = fetch_model(probe, services, services.progress)
    except Offline as reason:
        raise UsageError(str(reason)) from reason
    except UsageError as error:
        raise UsageError(str(error).replace("--inputs", next((f for f in paths if paths[f]), "--test-data"))) from error
    spec, unlabelled = source.applied_to(spec), source.applied_to(unlabelled)
    model = pick_outputs(source.model or load_model(source.path), spec.model.output_names, [])
    notes: list[Diagnostic] = []
    # --labels are those of the test data, so the validation data must bring its own.
    specs = {"--test-data": spec, "--validation-data": spec.updated(labels=None)}
    test, calibration, train, validation = (
        Dataset(flag, specs.get(flag, unlabelled).updated(sources=tuple(given)), model, source.folders, services, notes)
        if given
        else None
        for flag, given in paths.items()
    )
    add(record, *source.notes, *notes)
    return model, Data(calibration, train, test, validation)


def _save_export(source: Path, folder: RunFolder, copy: Path | None, progress: Progress) -> None:
    with writing(own := folder.path / "export"):
        saving.copy_export(source, folder.staging.files / "export")
    if copy and folder.report.exit_code:
        progress.say(f"{copy} was not written, since the model has not passed. It is in {own}.")
    elif copy and copy.resolve() != own.resolve():
        saving.save(source, copy)


def compress_model(
    name: str, request: Request, given: Mapping[str, Any], on_report: Callable[[Report], None]
) -> RunFolder:
    """Compresses a model. `given` holds the command's own flags, and `on_report` gets the report before it is saved."""
    flags, recipe = read_flags(given)
    settings = request.settings
    progress = Progress()
    if request.given.get("expected") or (request.given.get("inputs") and flags.test_data):
        raise UsageError("compress is measured on --test-data: drop --expected and --inputs")
    if recipe.prune and not FUNCTION_IN_FILE.fullmatch(name):
        raise UsageError(f"--prune changes a model's layers, so it needs their code: give file.py:factory, not {name}")
    spec = case_for(name, request.with_options(max_drop=flags.max_drop, inputs=None)).updated(max_error=flags.max_error)
    backends = on_device(parse_backends(flags.backends), spec.timing.device)
    for backend in (backend for backend in backends if backend.model):
        raise UsageError(f"backend {backend.text!r}: compress gives it the model, so drop the option model")
    paths = {
        "--test-data": flags.test_data or request.given.get("inputs") or (),
        "--calibration-data": flags.calibration_data,
        "--train-data": flags.train_data,
        "--validation-data": flags.validation_data,
    }
    with reporting(settings.out) as folder, contextlib.ExitStack() as stack:
        report = folder.report
        folder.parts = ["export"]
        check_part(folder.path, "export", "export", MANIFEST)
        if copy := flags.export:
            saving.check_target(copy)
            if folder.path.resolve().is_relative_to(copy.resolve()):
                raise UsageError(f"--export {copy} would hold --out, which gets an export/ anyway: drop --export")
        record = Compression(config=recipe.as_json())
        services = stack.enter_context(contextlib.closing(ServicePool(settings, progress)))
        services.are_built(backends)  # A version that does not exist should not wait for the training.
        scratch = stack.enter_context(scratch_folder())
        model, data = _load(spec, paths, services, record)
        with progress.step("Reading the data"):
            pipeline = Pipeline(spec, model, recipe, data, record, scratch)
        stack.callback(pipeline.scorer.close)
        report.compression = record
        pipeline.optimize(remote_tools(name, model, services), services)
        compiler = Compiler(pipeline, settings, services)
        export = scratch / "export"
        compiler.compile(report, backends, flags.min_speedup, export, outputs_folder(folder, settings))
        report.exit_code = exit_code(report)
        if compiler.has_lost_too_much:
            progress.say("Nothing was exported, since the model has lost too much.")
        else:
            record.export = str(folder.path / "export")
            saving.fill(export, pipeline.model, compiler, backends, report)
            _save_export(export, folder, copy, progress)
        on_report(report)
    return folder
