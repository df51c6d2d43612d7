"""Runs a model on two backends, narrows down where they part, and writes a reproducer."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from lockstep._base.diagnostics import Caution, Finding, Note, of_kind
from lockstep._base.errors import UsageError
from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec, Request, RunSettings
from lockstep._engines.backends import on_device
from lockstep._engines.discovery import exporting_engine
from lockstep._models.fetching import fetch_model
from lockstep._models.hub import Offline
from lockstep._onnx.extraction import Extractor
from lockstep._output.folders import make_folder, writing
from lockstep._output.reports import RunFolder, reporting
from lockstep._render.sentences import add
from lockstep._runner.assembly import reported_in
from lockstep._runner.case_run import CaseRun
from lockstep._runner.export_check import has_original
from lockstep._runner.rewrite_check import FaultyRewrite
from lockstep._runner.scenarios import scenario_of
from lockstep._runtime.pool import ServicePool
from lockstep._schema.files import report_json
from lockstep._schema.location import Location, Node
from lockstep._schema.outcome import exit_code
from lockstep._schema.report import Case, Report
from lockstep._schema.verdicts import judge, most_serious
from lockstep._workflows.locate.exports import locate_in_export
from lockstep._workflows.locate.failing_layers import failing_layer, save_both_files
from lockstep._workflows.locate.locator import Locator, failing_set, furthest_apart
from lockstep._workflows.locate.reproducer import FOLDER, Reproducer, check_reproducer
from lockstep._workflows.locate.subgraph_runner import SubgraphRunner
from lockstep._workflows.run import case_for, outputs_folder
from lockstep._workload.making import onnx_workload
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors

_TITLES = {
    "operator": "An operator differs",
    "fusion": "Fused operators differ",
    "group": "A group of operators differs",
    "rounding": "Rounding error grows",
    "ties": "A tie is broken in two ways",
    "overflow": "A value overflows float16",
    "failure": "A failure was narrowed down",
    "export": "The export differs from the module",
}


def _without_fallback(workload: Workload, run: CaseRun, found: Location) -> Workload:
    """Returns the rewritten model if a backend went wrong on that, and else the original, for its refusal."""
    workload = replace(workload, spec=workload.spec.updated(rewrites=False))
    split = run.check.split if run.check else None
    for one in run.backends:
        if one.opener.rewrite and (split or (one.failure and not isinstance(one.failure, FaultyRewrite))):
            index = split.input_set if split else failing_set(workload, one)
            inputs, expected = workload.input_sets[index], workload.expected[index : index + 1]
            add(found, Note.LOCATED_IN_REWRITE.of(one.label))
            model, shapes = one.opener.running_model(inputs), workload.shapes_of(inputs)
            return replace(workload.only(inputs), model=model, shapes=shapes, expected=expected, batches=None)
    return workload


def _as_given(spec: CaseSpec, services: ServicePool) -> Workload | None:
    """Returns the workload of `run`, if one backend runs a module itself there, and the other its export."""
    exporters = [backend for backend in spec.backends if backend.engine and backend.engine.name == exporting_engine()]
    if len(exporters) != 1 or any(backend.model for backend in spec.backends):
        return None
    with contextlib.suppress(Offline):  # The next attempt reports it.
        source = fetch_model(spec, services, services.progress)
        if source.checkpoint or (source.model and source.model.native):
            workload = scenario_of(spec).load(spec, source, services)
            return workload if has_original(workload) else None
    return None


def _between_files(
    found: Location, workload: Workload, run: CaseRun, whole: Case, services: ServicePool, folder: RunFolder
) -> None:
    """Takes the word of the layer check, which alone can pair the tensors of two files."""
    found.compiles, found.summary = 2 * len(run.backends), whole.summary
    if not (layer := failing_layer(workload, run.backends, whole, services)):
        return
    fault, reference = layer.failure.record(), layer.failure.subject.reference.model
    nodes = enumerate(reference.graph.proto.node)
    found.nodes = [
        Node(index=index, name=node.name, op_type=node.op_type, outputs=[*filter(None, node.output)])
        for index, node in nodes
        if fault.node == (node.name or "".join(node.output[:1]))
    ]
    found.cause = "operator" if fault.nodes == 1 else "group"
    where = "at" if fault.nodes == 1 else "in the layer around"
    found.summary = f"the two files part {where} node {fault.node!r} ({fault.op_type})"
    add(found, Finding.LOCATED.of(*found.backends, summary=found.summary))
    with writing(folder.path / FOLDER):
        if save_both_files(layer, workload, folder.staging.files / FOLDER):
            add(
                found,
                Note.BOTH_FILES.of(folder=FOLDER),
                *([Note.HOLDS_USER_DATA.of()] if workload.spec.inputs.sources else []),
            )


def _locate(found: Location, spec: CaseSpec, settings: RunSettings, folder: RunFolder, progress: Progress) -> None:
    report, backends = folder.report, spec.backends
    with contextlib.closing(ServicePool(settings, progress)) as services:
        services.are_built(backends)

        def run_whole(workload: Workload) -> CaseRun:
            report.cases.clear()
            with reported_in(report.cases, CaseRun(spec)) as run:
                run.run(workload, backends, services, progress, settings)
                run.save_outputs(1, outputs_folder(folder, settings))
            return run

        if native := _as_given(spec, services):
            run = run_whole(native)
            split = run.check.split if run.check else None
            found.compiles = len(backends)
            if split and locate_in_export(found, run.workload or native, split.input_set, services):
                return
        workload, notes = onnx_workload(spec, "locate", services)
        add(found, *notes)
        run = run_whole(workload)
        if workload.other_models:
            _between_files(found, run.workload or workload, run, report.cases[0], services, folder)
            return
        if any(one.opener.fallback for one in run.backends):
            workload = _without_fallback(workload, run, found)
            run = run_whole(workload)
        whole, backend_runs = report.cases[0], run.backends
        agrees = next((pair.agrees for pair in whole.agreement if [*pair.labels] == found.backends), None)
        failed = [position for position, result in enumerate(whole.results) if result.status != "ok"]
        found.compiles, found.summary = len(backends), whole.summary
        add(found, *of_kind(whole.diagnostics, Caution.CHECKER_REJECTS, Caution.FIXED_SIZE))
        if any(result.status == "unavailable" for result in whole.results) or (agrees is None and not failed):
            return
        is_failure = bool(failed) and agrees is not False
        with progress.step("Narrowing it down" if is_failure or not agrees else "Following the error") as update:
            outputs: dict[str, Tensors] = {}
            split = run.check.split if run.check else None
            layer = None if is_failure else failing_layer(workload, backend_runs, whole, services)
            if is_failure:
                index = failing_set(workload, backend_runs[failed[-1]])
            elif layer and not split:
                index = layer.failure.input_set
            else:
                index, outputs = furthest_apart(workload, backend_runs, split)
            inputs = workload.input_sets[index]
            chosen = replace(workload.only(inputs), shapes=workload.shapes_of(inputs))
            extractor = Extractor(chosen.model, chosen.shapes, chosen.spec, with_dead_ends=is_failure)
            runner = SubgraphRunner(extractor, chosen, whole, services, update)
            locator = Locator(found, runner, whole.results)
            narrowed = locator.failure(failed[-1]) if is_failure else None
            if outputs:
                narrowed = locator.difference(outputs, differs=bool(split))
            if layer and (not narrowed or narrowed[1].cause in ("rounding", "ties")):
                narrowed = locator.known(layer) or narrowed
        if narrowed:
            reproducer = Reproducer(found, *narrowed, whole, folder.staging.files / FOLDER)
            with writing(folder.path / FOLDER):
                reproducer.write(report, folder.path / FOLDER, settings.timeout_s)
        found.compiles = runner.compiles
        if workload.expected and (off := [r.label for r in whole.results if r.agrees is False]):
            add(found, Note.DIFFERS_FROM_EXPECTED.of(*off))


def locate_fault(
    model: str, request: Request, progress: Progress, tidy: Callable[[Report], None] = lambda _: None
) -> tuple[Location, RunFolder]:
    """`tidy` may change the report before it is written."""
    spec, settings = case_for(model, request), request.settings
    if len(spec.backends) != 2:
        raise UsageError("locate takes two backends, the reference first: -b onnxruntime -b tvm")
    for flag in spec.timing.gates:
        raise UsageError(f"locate has no {flag}: lockstep layers shows where the time goes")
    spec = spec.updated(warmup=spec.timing.warmup or 0, iterations=spec.timing.iterations or 1, records_noise=False)
    spec = spec.updated(backends=tuple(on_device(spec.backends, spec.timing.device)))
    found = Location(backends=[backend.label for backend in spec.backends])
    with reporting(settings.out, ["locate.json"]) as folder:
        report, folder.parts = folder.report, [FOLDER]
        check_reproducer(folder.path, [Path(model), *spec.inputs.sources, spec.check.expected, settings.export])
        if settings.export:
            make_folder(settings.export, "--export")
        report.location = found
        try:
            _locate(found, spec, settings, folder, progress)
        finally:
            if any(case.results for case in report.cases):
                folder.staging.write("locate.json", report_json(found))
        report.exit_code = most_serious([judge(found.diagnostics).exit_code, exit_code(report)])
        report.title, report.summary = _TITLES.get(found.cause or ""), found.summary
        tidy(report)
    return found, folder
