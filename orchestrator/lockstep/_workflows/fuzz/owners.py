"""Tells whether a fault is the engine's or Lockstep's."""

from dataclasses import dataclass

from lockstep._base.errors import BackendFailure
from lockstep._fuzz.faults import Fault, Outcome
from lockstep._fuzz.sample import Sample
from lockstep._runner.own_faults import plain_backend
from lockstep._schema.fuzzing import Owner
from lockstep._workflows.fuzz.bench import Bench


@dataclass(frozen=True)
class Blame:
    owner: Owner
    evidence: str


def _as_it_comes(bench: Bench, label: str, sample: Sample) -> tuple[str, Outcome] | None:
    backend = bench.backend(label)
    if not backend.engine:
        return None
    worker = bench.stock_worker(label, plain_backend(backend, backend.engine.family))
    return f"{backend.engine.family}:stock", bench.run_on(worker, sample.model(), sample)


def blame(bench: Bench, fault: Fault, sample: Sample) -> Blame:
    label, build = fault.label, bench.builds[fault.label]
    if not fault.is_sided:
        return Blame("unknown", "ONNX's reference evaluator agrees with neither backend")
    if bench.is_rewritten(label):
        original = bench.run_on(bench.worker(bench.backend(label)), sample.model(), sample)
        if not bench.fault(label, sample, original):
            return Blame("lockstep", "the backend is right on the graph before it is rewritten")
    if build.converter.startswith("Lockstep"):
        return Blame(
            "lockstep", "the engine reads no ONNX, and Lockstep's importer answers for the operators that it picks"
        )
    if not build.schedules:
        return Blame("engine", "the engine reads the ONNX file itself")
    if not (found := _as_it_comes(bench, label, sample)):
        return Blame("unknown", "Lockstep schedules its loops, and a running service cannot be tried without that")
    name, outcome = found
    plain = bench.fault(label, sample, outcome)
    if plain and plain.kind == fault.kind:
        return Blame("engine", f"{name} shows it too")
    if plain or isinstance(outcome, BackendFailure):
        return Blame("unknown", f"{name} fails on the graph in another way")
    return Blame("lockstep", f"{name} is right, so Lockstep's kernels or schedules are not")
