"""`lockstep locate`: its flags, its runs and what it prints."""

import contextlib
import sys
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from lockstep._base.errors import FINDING, BackendFailure, UsageError
from lockstep._base.progress import Progress
from lockstep._base.text import listed, plain
from lockstep._cli.flags import RunFlags
from lockstep._cli.run import case_for, run_settings
from lockstep._config.specs import CaseSpec
from lockstep._output.folders import writing
from lockstep._output.reports import RunFolder, reporting
from lockstep._render import wording
from lockstep._render.terminal import indented
from lockstep._runner.case_run import run_case, save_outputs
from lockstep._runner.cases import RunSettings
from lockstep._runtime.pool import ServicePool
from lockstep._schema.files import report_json
from lockstep._schema.outcome import exit_code
from lockstep._schema.report import Case, Location, Report
from lockstep._workflows.locate.extraction import Cutter
from lockstep._workflows.locate.locator import Locator, failing_set, furthest_apart
from lockstep._workflows.locate.reproducer import FOLDER, Reproducer, check_reproducer
from lockstep._workflows.locate.subgraph_runner import SubgraphRunner
from lockstep._workload.fetching import fetch_model, workload_for
from lockstep._workload.hub import Offline
from lockstep._workload.workload import Workload

_TITLES = {
    "operator": "An operator differs",
    "fusion": "Fused operators differ",
    "group": "A group of operators differs",
    "rounding": "Rounding error grows",
    "ties": "A tie is broken in two ways",
    "failure": "A failure was narrowed down",
}


def _as_onnx(workload: Workload, found: Location) -> Workload:
    if not workload.model.files:
        raise UsageError(f"locate cuts an ONNX graph up, and {workload.spec.model} has none: {workload.model.refusal}")
    if workload.model.native:
        found.notes.append("every backend runs the ONNX export here, so a fault of the exporter itself does not show")
        workload.notes[:] = [note for note in workload.notes if not note.startswith("pytorch runs")]
    return replace(workload, model=replace(workload.model, native=None))


def _locate(found: Location, spec: CaseSpec, settings: RunSettings, folder: RunFolder) -> None:
    report = folder.report
    progress, backends = Progress(), [replace(backend, gpu=spec.device != "cpu") for backend in spec.backends]
    spec = replace(spec, backends=tuple(backends))
    with contextlib.closing(ServicePool(settings.launcher, settings.timeout_s, progress)) as services:
        services.are_built(backends)
        try:
            workload = _as_onnx(workload_for(spec, fetch_model(spec, services, progress), services, progress), found)
        except Offline as reason:
            raise BackendFailure("unavailable", str(reason)) from reason
        whole = Case(name=spec.name, model=spec.model, seed=spec.seed, summary="the run ended before this case had")
        report.cases.append(whole)
        contenders = run_case(whole, workload, backends, services, progress, settings.extras)
        if settings.outputs_folder:
            save_outputs(contenders, 1, settings.outputs_folder)
        agrees = next((pair.agrees for pair in whole.agreement if [*pair.labels] == found.backends), None)
        failed = [position for position, result in enumerate(whole.results) if result.status != "ok"]
        found.compiles, found.summary = len(backends), whole.summary
        if any(result.status == "unavailable" for result in whole.results) or (agrees is None and not failed):
            return
        is_failure = bool(failed) and agrees is not False
        with progress.step("Narrowing it down" if is_failure or not agrees else "Following the error") as update:
            index, outputs = (
                (failing_set(workload, contenders[failed[-1]]), {})
                if is_failure
                else furthest_apart(workload, contenders)
            )
            inputs = workload.input_sets[index]
            chosen = replace(workload, input_sets=[inputs], shapes=workload.shapes_of(inputs), titles=[])
            lab = SubgraphRunner(Cutter(chosen, with_dead_ends=is_failure), chosen, whole, services, update)
            locator = Locator(found, lab, contenders)
            narrowed = locator.failure(failed[-1]) if is_failure else locator.difference(outputs, differs=not agrees)
        if narrowed:
            report.cases.append(Case(name=f"{spec.name}, reduced", model=str(folder.path / FOLDER / "model.onnx")))
            reproducer = Reproducer(found, *narrowed, whole, folder.staging.files / FOLDER)
            with writing(folder.path / FOLDER):
                reproducer.write(report.cases[-1], services, progress, settings.timeout_s)
        found.compiles = lab.compiles
        if workload.expected and (off := [r.label for r in whole.results if r.agrees is False]):
            found.notes.append(f"{listed(off)} {'differs' if len(off) == 1 else 'differ'} from --expected")


def _show(found: Location, report: Report, folder: Path, console: Console) -> None:
    console.print(plain(found.summary, "bold"))
    for line in found.evidence or wording.problems(report.cases[0]):
        console.print(indented(line, "red"))
    for line in wording.location_remarks(found):
        console.print(indented(line, ""))
    if found.nodes:
        console.print(plain(f"Reproducer: {folder / FOLDER}"), soft_wrap=True)
    console.print(plain(f"Report: {folder / 'locate.json'}, with report.html beside it"), soft_wrap=True)


def locate_fault(model: str, flags: RunFlags) -> int:
    spec = case_for(model, flags)
    if len(spec.backends) != 2:
        raise UsageError("locate takes two backends, the reference first: -b onnxruntime -b tvm")
    if any(backend.model for backend in spec.backends):
        raise UsageError("locate cuts one model up, so both backends must run it: drop the option model")
    if flags.max_slowdown is not None:
        raise UsageError("locate has no --max-slowdown: run --profile shows where the time goes")
    spec = replace(spec, warmup=spec.warmup or 0, iterations=spec.iterations or 1)
    found = Location(backends=[backend.label for backend in spec.backends])
    with reporting(flags.out, ["locate.json"]) as folder:
        report, folder.parts = folder.report, [FOLDER]
        check_reproducer(folder.path, [Path(model), *(flags.inputs or ()), flags.expected, flags.export])
        report.location = found
        try:
            _locate(found, spec, run_settings(flags, folder), folder)
        finally:
            if any(case.results for case in report.cases):
                folder.staging.write("locate.json", report_json(found))
        report.exit_code = FINDING if found.nodes else exit_code(report)
        report.title, report.summary = _TITLES.get(found.cause or ""), found.summary
    _show(found, report, folder.path, Console(highlight=False, quiet=flags.json))
    if flags.json:
        sys.stdout.write(report_json(found))
    return report.exit_code
