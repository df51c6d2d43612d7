"""Compiles the compressed model for the backend that will run it, and checks, scores and times it there."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lockstep._base.diagnostics import Note
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.progress import Update
from lockstep._config.specs import RunSettings
from lockstep._engines.backends import Backend
from lockstep._output.exports import file_names
from lockstep._runner.assembly import reported_in
from lockstep._runner.case_run import CaseRun
from lockstep._runtime.pool import ServicePool
from lockstep._schema.compression import Stage
from lockstep._schema.report import Report
from lockstep._stats.gates import speed_up_gate
from lockstep._stats.ratios import Pairing
from lockstep._workflows.compress.loss import BASELINE, COMPRESSED, loss_of
from lockstep._workflows.compress.pipeline import Pipeline
from lockstep._workflows.compress.scoring import in_chunks
from lockstep._workload.making import with_fixed_shapes
from lockstep._workload.shipped_inputs import generated_like_the_first
from lockstep._workload.trials import Trials
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors


class Compiler:
    """Checks the compressed model against its golden outputs, since it is meant to differ from the baseline. Those are
    its own, with int8 simulated in float, because integer kernels can saturate."""

    def __init__(self, pipeline: Pipeline, settings: RunSettings, services: ServicePool) -> None:
        self._pipeline, self._settings, self._services = pipeline, settings, services
        inputs, shapes = pipeline.input_sets, pipeline.shapes
        self.shipped_inputs = inputs[0] if settings.export_inputs else self._generated_inputs()
        with pipeline.judged(pipeline.model, inputs[0], pipeline.judge(services), is_plain=True) as infer:
            golden = [infer(one) for one in inputs]
            self.shipped_outputs = infer(self.shipped_inputs)
        # This says whether the model has lost more than it may, so that it must not be shipped.
        self.has_lost_too_much = False
        baseline, compressed = (
            with_fixed_shapes(replace(model, native=None), shapes, services)
            for model in (pipeline.baseline, pipeline.model)
        )
        spec = pipeline.spec.updated(sources=(), min_accuracy=None, max_drop=None, metric=None, records_noise=False)
        others = {BASELINE: baseline}
        # A warning on how the data was read belongs to each case, since only cases give the exit code.
        notes = [Note.GOLDEN_OUTPUTS.of(), *(x for x in pipeline.record.diagnostics if x.severity == "warning")]
        self.workload = Workload(
            spec, compressed, shapes, inputs, notes, golden, other_models=others, only_timed=others
        )

    def _generated_inputs(self) -> Tensors:
        pipeline = self._pipeline
        like = Workload(pipeline.spec, pipeline.baseline, pipeline.shapes, pipeline.input_sets)
        try:
            return generated_like_the_first(like, Trials([pipeline.judging_backend], self._services).refusal)
        except UsageError as error:
            raise UsageError(f"the export needs inputs, and {error}: --export-inputs saves your own") from error

    def compile(
        self,
        report: Report,
        backends: Sequence[Backend],
        min_speedup: float | None,
        export: Path,
        outputs_folder: Path | None = None,
    ) -> None:
        """Adds a case and a stage for each backend, and saves what it timed below `export`."""
        spec, record = self.workload.spec, self._pipeline.record
        uncompiled = self._pipeline.stage
        for backend, name in zip(backends, file_names([backend.label for backend in backends]), strict=True):
            with reported_in(report.cases, CaseRun(spec.updated(name=f"{spec.name} on {backend.label}"))) as run:
                if stage := self._run(run, backend, export / "compiled" / name):
                    record.stages.append(stage)
                    if min_speedup and stage.speed_up:
                        run.diagnostics += speed_up_gate(stage.speed_up, min_speedup)
                # A model that this backend does not run is judged as ONNX Runtime has scored it.
                loss = [*loss_of(record, stage or uncompiled, self._pipeline.spec.check)]
                self.has_lost_too_much |= any(one.severity == "finding" for one in loss)
                run.diagnostics += loss
                run.save_outputs(len(report.cases) + 1, outputs_folder)

    def _run(self, run: CaseRun, backend: Backend, library: Path) -> Stage | None:
        pipeline, scored = self._pipeline, list[Stage]()

        def infer(inputs: Tensors) -> Tensors:
            if (outputs := run.backends[1].infer(inputs)) is None:
                raise run.backends[1].failure or BackendFailure("error", "its worker has ended")
            return outputs

        def score_and_export(update: Update) -> None:
            with contextlib.suppress(BackendFailure):  # Its result says why.
                title = f"compiled for {backend.label}"
                scored.append(pipeline.scorer.score(title, in_chunks(infer, pipeline.batch_size), update))
            run.diagnostics += run.by_products[COMPRESSED].export(library, self.shipped_inputs)
            run.by_products[COMPRESSED].export_folder = None  # That folder is not where it will stay.

        pair = [replace(backend, label=label) for label in (BASELINE, COMPRESSED)]
        services = self._services
        run.run(self.workload, pair, services, services.progress, self._settings, after_timing=score_and_export)
        slow, fast = map(run.rounds_of, run.backends)
        for stage in scored:
            stage.size_bytes, stage.macs = pipeline.model.size_bytes, pipeline.record.stages[-1].macs
            stage.backend = backend.label
            stage.speed_up = Pairing(slow, fast).median() if slow and fast else None
        return next(iter(scored), None)
