"""Runs a model on two backends, narrows down where they part, and writes a reproducer."""

import contextlib
from dataclasses import replace
from pathlib import Path

from lockstep._base.diagnostics import Caution, Note, of_kind
from lockstep._base.errors import UsageError
from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec, Request, RunSettings
from lockstep._engines.backends import on_device
from lockstep._onnx.extraction import Extractor
from lockstep._output.folders import make_folder, writing
from lockstep._output.reports import RunFolder, reporting
from lockstep._render.sentences import add
from lockstep._runner.assembly import reported_in
from lockstep._runner.case_run import CaseRun
from lockstep._runner.rewrite_check import FaultyRewrite
from lockstep._runtime.pool import ServicePool
from lockstep._schema.files import report_json
from lockstep._schema.outcome import exit_code
from lockstep._schema.report import Location
from lockstep._schema.verdicts import judge, most_serious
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


def _locate(found: Location, spec: CaseSpec, settings: RunSettings, folder: RunFolder, progress: Progress) -> None:
    report, backends = folder.report, spec.backends
    with contextlib.closing(ServicePool(settings, progress)) as services:
        services.are_built(backends)
        workload, notes = onnx_workload(spec, "locate", services)
        add(found, *notes)

        def run_whole(workload: Workload) -> CaseRun:
            report.cases.clear()
            with reported_in(report.cases, CaseRun(spec)) as run:
                run.run(workload, backends, services, progress, settings)
                run.save_outputs(1, outputs_folder(folder, settings))
            return run

        run = run_whole(workload)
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
            if is_failure:
                index = failing_set(workload, backend_runs[failed[-1]])
            else:
                index, outputs = furthest_apart(workload, backend_runs, run.check.split if run.check else None)
            inputs = workload.input_sets[index]
            chosen = replace(workload.only(inputs), shapes=workload.shapes_of(inputs))
            extractor = Extractor(chosen.model, chosen.shapes, chosen.spec, with_dead_ends=is_failure)
            runner = SubgraphRunner(extractor, chosen, whole, services, update)
            locator = Locator(found, runner, whole.results)
            narrowed = locator.failure(failed[-1]) if is_failure else locator.difference(outputs, differs=not agrees)
        if narrowed:
            reproducer = Reproducer(found, *narrowed, whole, folder.staging.files / FOLDER)
            with writing(folder.path / FOLDER):
                reproducer.write(report, folder.path / FOLDER, settings.timeout_s)
        found.compiles = runner.compiles
        if workload.expected and (off := [r.label for r in whole.results if r.agrees is False]):
            add(found, Note.DIFFERS_FROM_EXPECTED.of(*off))


def locate_fault(model: str, request: Request) -> tuple[Location, RunFolder]:
    spec, settings = case_for(model, request), request.settings
    if len(spec.backends) != 2:
        raise UsageError("locate takes two backends, the reference first: -b onnxruntime -b tvm")
    if any(backend.model for backend in spec.backends):
        raise UsageError("locate cuts one model up, so both backends must run it: drop the option model")
    if spec.timing.max_slowdown is not None:
        raise UsageError("locate has no --max-slowdown: lockstep layers shows where the time goes")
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
            _locate(found, spec, settings, folder, Progress())
        finally:
            if any(case.results for case in report.cases):
                folder.staging.write("locate.json", report_json(found))
        report.exit_code = most_serious([judge(found.diagnostics).exit_code, exit_code(report)])
        report.title, report.summary = _TITLES.get(found.cause or ""), found.summary
    return found, folder
