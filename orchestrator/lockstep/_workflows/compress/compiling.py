"""The last stage: the compressed model on the backend that will run it, checked, scored and timed."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lockstep._base.errors import BackendFailure
from lockstep._base.progress import Progress, Update
from lockstep._check.accuracy import missed_gates
from lockstep._check.pairs import TOLERANCES
from lockstep._engines.backends import Backend
from lockstep._output.exports import file_names
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.case_run import Extras, run_case, save_outputs
from lockstep._runner.cases import RunSettings
from lockstep._runtime.pool import ServicePool
from lockstep._schema.outcome import gate_speed_up
from lockstep._schema.report import Case, Report, Stage
from lockstep._stats.intervals import ratio
from lockstep._workflows.compress.pipeline import Pipeline
from lockstep._workflows.compress.scoring import in_chunks
from lockstep._workload.fetching import with_fixed_shapes
from lockstep._workload.workload import Workload

_BASELINE, _COMPRESSED = "baseline", "compressed"
_LOOSEST_TOLERANCE = 0.2


def _gate(case: Case, pipeline: Pipeline, stage: Stage, min_speedup: float | None) -> None:
    record = pipeline.record
    accuracies = {_BASELINE: record.stages[0].accuracy, _COMPRESSED: stage.accuracy}
    case.findings += missed_gates(accuracies, _BASELINE, [_COMPRESSED], pipeline.spec, record.metric)
    case.findings += [
        f"its output {name!r} has NaN or infinity where the baseline's has not" for name in stage.not_finite
    ]
    if min_speedup is not None and stage.speed_up:
        gate_speed_up(case, stage.speed_up, min_speedup)


class Compiler:
    """The compressed model is meant to differ from the baseline. What it must agree with is its golden outputs:
    its own, on the engine that scored the stages."""

    def __init__(self, pipeline: Pipeline, settings: RunSettings, services: ServicePool, progress: Progress) -> None:
        self._pipeline, self._settings, self._services, self._progress = pipeline, settings, services, progress
        inputs, shapes = pipeline.input_sets, pipeline.shapes
        with pipeline.judged(pipeline.model, inputs[0], pipeline.judge(services)) as infer:
            golden = [infer(one) for one in inputs]
        baseline, compressed = (
            with_fixed_shapes(replace(model, native=None), shapes, services, progress)
            for model in (pipeline.baseline, pipeline.model)
        )
        spec = replace(pipeline.spec, inputs=(), min_accuracy=None, max_drop=None, metric=None)
        others, notes = {_BASELINE: baseline}, ["compressed is checked against its own outputs on ONNX Runtime"]
        if pipeline.rounding_error > TOLERANCES["quantized"] and None not in spec.tolerances:
            # One value that rounds the other way moves all that follow, so engines differ by a part of that error.
            tolerance = round(min(pipeline.rounding_error, _LOOSEST_TOLERANCE), 3)
            spec = replace(spec, tolerances={**spec.tolerances, None: tolerance})
            notes.append(f"the tolerance is {tolerance:g}, since quantizing moves this model's outputs by as much")
        self.workload = Workload(
            spec, compressed, shapes, inputs, notes, golden, other_models=others, only_timed=others
        )

    def compile(self, report: Report, backends: Sequence[Backend], min_speedup: float | None, libraries: Path) -> None:
        """Adds a case and a stage for each backend, and exports what it timed into `libraries`."""
        spec = self.workload.spec
        for backend, name in zip(backends, file_names([backend.label for backend in backends]), strict=True):
            report.cases.append(case := Case(name=f"{spec.name} on {backend.label}", model=spec.model, seed=spec.seed))
            if stage := self._run(case, len(report.cases), backend, libraries / name):
                self._pipeline.record.stages.append(stage)
                _gate(case, self._pipeline, stage, min_speedup)

    def _run(self, case: Case, number: int, backend: Backend, library: Path) -> Stage | None:
        pipeline, scored = self._pipeline, list[Stage]()

        def score_and_export(contenders: Sequence[BackendRun], update: Update) -> None:
            with contextlib.suppress(BackendFailure):  # its result says why
                infer = in_chunks(contenders[1], pipeline.batch_size)
                scored.append(pipeline.scorer.score(f"compiled for {backend.label}", infer, update))
            if not contenders[1].export(library):
                case.findings.append("the compiled model could not be exported")
            contenders[1].result.export = None  # that folder is not where it will stay

        pair = [replace(backend, label=label) for label in (_BASELINE, _COMPRESSED)]
        extras = Extras(self._settings.extras.profile, then=score_and_export)
        contenders = run_case(case, self.workload, pair, self._services, self._progress, extras)
        if self._settings.outputs_folder:
            save_outputs(contenders, number, self._settings.outputs_folder)
        for stage in scored:
            slow, fast = case.results
            stage.size_bytes, stage.macs = pipeline.model.size_bytes, pipeline.record.stages[-1].macs
            stage.backend, stage.speed_up = (
                backend.label,
                ratio(slow.rounds, fast.rounds) if fast.vs_reference else None,
            )
        return next(iter(scored), None)
