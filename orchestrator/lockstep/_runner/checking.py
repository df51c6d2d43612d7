"""Cross-checks a case's backends, with the further runs that this needs."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lockstep._check.answers import ExtraRuns
from lockstep._check.cross_check import Candidate, CrossCheck, cross_check
from lockstep._check.rule import NEAR
from lockstep._onnx.precision import is_rounded_coarsely
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.evidence import who_is_wrong
from lockstep._runner.layer_check.checker import LayerChecker
from lockstep._runner.noise_meter import NoiseMeter, plain_service
from lockstep._runner.own_faults import own_faults
from lockstep._runner.replaying import replay
from lockstep._runner.rewrite_check import FaultyRewrite, check_rewrites
from lockstep._runner.scenarios import scenario_of
from lockstep._runtime.pool import ServicePool
from lockstep._schema.outputs import Accuracy
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Array


def _probe(
    workload: Workload, backends: Mapping[str, BackendRun], tensor: str, input_set: int, label: str | None
) -> Array | None:
    """Runs the model again with an inner tensor as an output, on the backend with that label or else on any."""
    inputs = workload.input_sets[input_set]
    if tensor in inputs:
        return inputs[tensor]
    able = [one for one in backends.values() if one.is_running and label in (None, one.label)]
    # Where any will do, those that run the original come first.
    able.sort(key=lambda one: bool(one.opener.rewrite))
    attempts = (backend.opener.probe([tensor], inputs).get(tensor) for backend in able)
    return next((values for values in attempts if values is not None), None)


def _candidate(run: BackendRun, accuracy: Accuracy | None) -> Candidate:
    runs_natively = bool(run.prepared) and run.opener.artifact.format != "onnx"
    return Candidate(run.label, [*run.answers], run.is_running, run.precision, run.engine, accuracy, runs_natively)


def cross_checked(
    workload: Workload, runs: Sequence[BackendRun], pool: ServicePool, accuracy: Mapping[str, Accuracy] | None = None
) -> CrossCheck:
    """Compares the backends' outputs, and says who is wrong if they differ."""
    checked = {one.label: one for one in runs if one.label not in workload.only_timed}
    services = [(one.backend, one.client) for one in runs]
    # A service is started just for a later `compare` only where the tolerance alone is likely to fail.
    is_rough = any(is_rounded_coarsely(workload.model.graph, name) for name in workload.model.outputs)
    records = bool(workload.spec.check.records_noise and workload.model.files and (is_rough or plain_service(services)))

    def is_steady(label: str, *output: object) -> bool:
        return label in checked and output in checked[label].answers.steady

    with contextlib.ExitStack() as stack:
        meter = stack.enter_context(NoiseMeter(lambda: services, pool))
        graphs = scenario_of(workload.spec).inner_graphs(workload, meter.plain_run)
        layers = stack.enter_context(LayerChecker(workload, checked, meter, graphs))
        probe = functools.cache(functools.partial(_probe, workload, checked))
        replays = functools.cache(functools.partial(replay, workload, checked, meter))
        extra = ExtraRuns(probe, meter.runs, is_steady, replays, meter.plain_run)

        def compared() -> CrossCheck:
            candidates = [_candidate(run, (accuracy or {}).get(label)) for label, run in checked.items()]
            check_layers = None if workload.spec.check.quick else layers.findings
            return cross_check(workload, candidates, extra, check_layers, records_noise=records)

        found = compared()
        on_rewrites = {note.backends[0]: note for note in check_rewrites(workload, [*checked.values()], found, meter)}
        if any(isinstance(one.failure, FaultyRewrite) for one in runs):
            found = compared()
        more = own_faults(workload, found, [*checked.values()], pool, extra)
        ours = {label for note in more for label in note.backends}
        blamed = who_is_wrong(workload, found, runs, meter, pool)
        more += [
            replace(note, backends=rest) for note in blamed if (rest := [x for x in note.backends if x not in ours])
        ]
        if any((pair.rel_rms or 0) > NEAR for pair in found.pairs):  # A smaller error needs no noise.
            more += meter.warnings
    notes = {**found.notes, **{label: [note, *found.notes.get(label, [])] for label, note in on_rewrites.items()}}
    return replace(found, diagnostics=found.diagnostics + more, notes=notes)
