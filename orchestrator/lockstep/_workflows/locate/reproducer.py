"""Writes `repro/`, with the reduced model and all that a bug report needs, and runs it again from its files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from lockstep._base.diagnostics import Note
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.progress import Update
from lockstep._base.tensor_files import read_npz, write_npz
from lockstep._check.compare import rms
from lockstep._config.specs import CaseSpec, RunSettings
from lockstep._engines.backends import Backend
from lockstep._engines.discovery import engines, family_of
from lockstep._models.processors import ServiceProcessors
from lockstep._models.sources import Source
from lockstep._onnx.evaluator import evaluate
from lockstep._output.exports import file_names
from lockstep._output.folders import check_part
from lockstep._render import wording
from lockstep._render.sentences import add
from lockstep._runner.assembly import reported_in
from lockstep._runner.case_run import CaseRun
from lockstep._runner.own_faults import plain_backend
from lockstep._schema.location import Location
from lockstep._schema.report import Case, Report
from lockstep._workflows.locate.script import direct_source, side_for, write_script
from lockstep._workflows.locate.search import Culprit, Search
from lockstep._workflows.locate.subgraph_runner import SubgraphModel, differing
from lockstep._workload.loading import load_workload
from lockstep_proto._tensors import Tensors

_EVALUATOR = "onnx-reference"
_EVALUATOR_S = 60.0
FOLDER = "repro"


def check_reproducer(out: Path, used: Sequence[object]) -> None:
    if any(isinstance(path, Path) and path.resolve().is_relative_to((out / FOLDER).resolve()) for path in used):
        raise UsageError(f"this run reads from {out / FOLDER}, which it would replace: choose another --out")
    check_part(out, FOLDER, "reproducer", "model.onnx")


def _limits(case: Case, reference: Tensors) -> dict[str, float]:
    """Returns one bound for each output, since the cross-check's rules are too long for a short script."""
    limits = dict.fromkeys(reference, 0.0)
    has_layer_fault = len(reference) == 1 and any(x.layer_check and x.layer_check.faults for x in case.results)
    for output in (output for result in case.results for output in result.outputs if output.name in reference):
        limit = (output.tolerance or output.own_tolerance or 0) * (rms(reference[output.name]) or 1)
        # The difference may be within the tolerance of the whole, or show only in a layer.
        is_hidden = output.max_abs and (output.difference or has_layer_fault)
        limits[output.name] = float(f"{min(limit, (output.max_abs or 0) / 2) if is_hidden else limit:.3g}")
    random = {output.name for result in case.results[:1] for output in result.outputs if output.random}
    return {name: limit for name, limit in limits.items() if name not in random}


class Reproducer:
    def __init__(self, found: Location, search: Search, culprit: Culprit, whole: Case, folder: Path) -> None:
        self._found, self._search, self._culprit, self._folder = found, search, culprit, folder
        self._runner = search.runner
        self._whole = {result.label: result for result in whole.results}

    def write(self, report: Report, final: Path, timeout_s: float) -> None:
        """Adds the case that confirms it to `report`. The folder is only staged so far, and will be at `final`."""
        runner, folder, subgraph, whole = self._runner, self._folder, self._culprit.subgraph, self._runner.workload.spec
        folder.mkdir(exist_ok=True)
        write_npz(folder / "inputs.npz", runner.extractor.save(subgraph, self._search.values, folder / "model.onnx"))
        sources = {backend.label: self._direct_source(backend) for backend in runner.backends}
        spec = CaseSpec(f"{whole.name}, reduced", runner.backends, timing=whole.timing).updated(
            source=str(final / "model.onnx"),
            sources=(read_npz(folder / "inputs.npz", "the reproducer's inputs"),),
            tolerances={name: value for name, value in runner.tolerances.items() if name in (None, *subgraph.outputs)},
            unordered=tuple(name for name in whole.check.unordered if name in subgraph.outputs),
            needs_evidence=False,
            records_noise=False,
        )
        workload = load_workload(spec, Source(folder / "model.onnx"), ServiceProcessors(runner.services))
        run = CaseRun(spec)

        def export(_: Update) -> None:
            inputs = workload.input_sets[0]
            for label, name in zip(sources, file_names([*sources]), strict=True):
                if not sources[label]:
                    by_products = run.by_products[label]
                    by_products.export(folder / name, inputs)
                    by_products.export_folder = by_products.export_folder and final / name

        services = runner.services
        with reported_in(report.cases, run):
            run.run(workload, runner.backends, services, services.progress, RunSettings(), after_timing=export)
            saved = self._save_outputs(run)
        runner.compiles += len(run.backends)
        self._confirm(case := report.cases[-1])
        outputs = {one.label: one.answers[0].outputs for one in run.backends if one.answers}
        self._ask_evaluator(SubgraphModel(subgraph, workload), outputs, min(timeout_s, _EVALUATOR_S))
        # The suspect comes last, so that the other has run before a crash.
        results = sorted(case.results, key=lambda result: result.label == self._search.suspect.label)
        sides = [
            side_for(r, engines().get(r.engine or ""), saved.get(r.label), sources[r.label], workload.shapes.dims)
            for r in results
        ]
        if idle := [side.label for side in sides if side.function == "None"]:
            add(self._found, Note.SCRIPT_CANNOT_RUN.of(*idle))
        if whole.inputs.sources:
            add(self._found, Note.HOLDS_USER_DATA.of())
        opening = f"# The model was cut, and evaluated, with onnx=={onnx.__version__}\n\n"
        (folder / "versions.txt").write_text(opening + wording.versions(case.results), encoding="utf-8")
        script = write_script(sides, _limits(case, next(iter(outputs.values()), {})), bool(whole.inputs.sources))
        (folder / "repro.py").write_text(script, encoding="utf-8")

    def _direct_source(self, backend: Backend) -> str:
        """Returns code that starts from the ONNX file, as an engine's makers want, but only if it shows the same."""
        result = self._whole[backend.label]
        engine = engines().get(family_of(result.engine or ""))
        source, options = direct_source(engine), backend.options
        is_on_cpu = not result.device and self._runner.workload.spec.timing.device == "cpu"
        if not engine or not source or not is_on_cpu or backend.files or "pipeline" in options:
            return ""
        # Only an engine with schedules of ours does anything that the script does not.
        if not (result.schedules or (engine.tuning and result.status != "ok" and options.get("stock") != "true")):
            return source
        if backend is not self._search.suspect:
            return "" if result.status == "ok" else source
        stock = replace(plain_backend(backend, engine.name) if backend.engine else backend, options={"stock": "true"})
        shows = self._search.shows_on(stock, self._culprit.subgraph)
        if shows is not None:
            add(self._found, (Note.STOCK_SHOWS_IT if shows else Note.STOCK_HIDES_IT).of(engine=engine.name))
        return source if shows else ""

    def _confirm(self, case: Case) -> None:
        self._found.evidence = wording.problems(case)
        if self._culprit.cause == "failure":
            label = self._search.suspect.label
            status = self._whole[label].status
            self._found.confirmed = any(r.label == label and r.status == status for r in case.results)
        else:
            self._found.confirmed = case.verdict == "mismatch"

    def _save_outputs(self, run: CaseRun) -> dict[str, str]:
        saved = {}
        for backend_run, name in zip(run.backends, file_names([_EVALUATOR, *self._whole])[1:], strict=True):
            if backend_run.answers:
                saved[backend_run.label] = f"outputs-{name}.npz"
                run.by_products[backend_run.label].outputs_file = f"{self._folder.name}/{saved[backend_run.label]}"
                write_npz(self._folder / saved[backend_run.label], backend_run.answers[0].outputs)
        return saved

    def _ask_evaluator(self, model: SubgraphModel, outputs: Mapping[str, Tensors], timeout_s: float) -> None:
        path = self._folder / f"outputs-{_EVALUATOR}.npz"
        try:
            evaluate(self._folder / "model.onnx", self._folder / "inputs.npz", path, timeout_s)
            third = read_npz(path, "its outputs")
        except (BackendFailure, UsageError) as failure:
            add(self._found, Note.NO_THIRD_OPINION.of(message=str(failure)))
            return
        for label, theirs in outputs.items():
            comparisons = self._runner.compare(model, theirs, third, self._search.values)
            self._found.third_opinion[label] = not differing(comparisons)
