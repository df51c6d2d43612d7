"""Compares a model's ONNX export with the module that it was made from, which is the truth about itself."""

import contextlib
from dataclasses import replace

from lockstep._base.errors import BackendFailure
from lockstep._check.answers import Answer, ExtraRuns
from lockstep._check.pairs import PairChecker
from lockstep._engines.discovery import engine_named, exporting_engine
from lockstep._models.transforms import exporter
from lockstep._runner.noise_meter import NoiseMeter
from lockstep._runtime.pool import ServicePool
from lockstep._runtime.session import Session
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors


def has_original(workload: Workload) -> bool:
    """Says whether the case's model is one that Lockstep has exported, and can still run as it was given."""
    model = workload.model
    return bool(model.files and model.native and model.native.format in engine_named(exporting_engine()).formats)


def _original_outputs(workload: Workload, inputs: Tensors, pool: ServicePool) -> Tensors | None:
    """Runs the module once, with none of its engine's optimisations."""
    assert workload.model.native
    backend = replace(exporter(), options={"stock": "true"})
    with contextlib.suppress(BackendFailure):
        client = pool.helper(backend)
        pool.dismiss(backend)
        outputs = workload.model.picked_outputs
        with Session(client, backend, workload.model.native, inputs, outputs=outputs, device="cpu") as session:
            return session.infer()
    return None


def export_differs(workload: Workload, input_set: int, meter: NoiseMeter, pool: ServicePool) -> str | None:
    """Says how the export, with no node fused, differs from the module on that input set, if it does."""
    inputs = workload.input_sets[input_set]
    if not has_original(workload) or not (exported := meter.plain_run(workload.model_on(inputs), inputs)):
        return None
    if not (original := _original_outputs(workload, inputs, pool)):
        return None
    answers = {"the module": [Answer(input_set, original)], "the export": [Answer(input_set, exported)]}
    verdicts = PairChecker(workload, ExtraRuns(noisy=meter.runs)).check(answers, "the export", "the module")
    differences = {name: verdict.comparison.difference for name, verdict in verdicts.items()}
    return next((f"output {name!r}: {text}" for name, text in differences.items() if text), None)
