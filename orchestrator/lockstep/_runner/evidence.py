"""Looks for evidence of which side of a mismatch is wrong."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from lockstep._base.cache import scratch_folder
from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.tensor_files import read_npz, write_npz
from lockstep._check.cross_check import CrossCheck, Split
from lockstep._check.truth import farther_side, majority
from lockstep._engines.discovery import family_of, plain_engine
from lockstep._onnx.evaluator import evaluate
from lockstep._onnx.model import Model
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.export_check import export_differs
from lockstep._runner.noise_meter import NoiseMeter
from lockstep._runtime.pool import ServicePool
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors

# ONNX's evaluator is written in Python, so only small models are worth waiting for.
_LARGEST_EVALUATED_BYTES, _EVALUATOR_S = 8 << 20, 10
# One side must be this many times as near as the other.
_RATIO = 5


def _in_float64(model: Model, inputs: Tensors) -> Tensors | None:
    if model.size_bytes + sum(array.nbytes for array in inputs.values()) <= _LARGEST_EVALUATED_BYTES:
        with scratch_folder() as folder, contextlib.suppress(BackendFailure, UsageError):
            write_npz(folder / "in.npz", inputs)
            evaluate(model.files[0].path, folder / "in.npz", folder / "out.npz", _EVALUATOR_S, in_float64=True)
            return read_npz(folder / "out.npz", "its outputs")
    return None


def _by_better_results(
    workload: Workload, split: Split, engines: Mapping[str, str], meter: NoiseMeter
) -> Iterator[Diagnostic | None]:
    """Tries a float64 reference, and then an unoptimised one."""

    def ask(found: Tensors | None, title: str) -> Diagnostic | None:
        truth = found.get(split.output) if found else None
        return None if truth is None else farther_side(split.outputs, split.pair, truth, title, _RATIO)

    model, other = (workload.model_for(label, split.input_set) for label in split.pair)
    if model.sha256 != other.sha256 or not model.files:
        return  # Each of two models has a truth of its own.
    inputs, plain = workload.input_sets[split.input_set], plain_engine().name
    yield ask(_in_float64(model, inputs), "a float64 run of ONNX's reference evaluator")
    if plain in map(engines.get, split.pair):
        blame = ask(meter.plain_run(model, inputs), f"a run of {plain} with no optimisation")
        # That run shares its engine's kernels, so it counts only against that engine.
        yield blame if blame and plain in map(engines.get, blame.backends) else None


def _by_layers(check: CrossCheck, workload: Workload, engines: Mapping[str, str]) -> Diagnostic | None:
    """Blames the plain engine's backends whose optimisations make a layer of the case's own model fail."""
    plain = plain_engine().name
    failing = [label for label, found in check.layers.items() if found.faults]
    wrong = [label for label in failing if engines.get(label) == plain and label not in workload.other_models]
    right = [label for label, found in check.layers.items() if found.checked and not found.faults]
    evidence = f"a run of that layer on {plain} with no optimisation"
    return Note.PROBABLY_WRONG.of(*wrong, evidence=evidence, others=right, importers=[]) if wrong and right else None


def who_is_wrong(
    workload: Workload, check: CrossCheck, backends: Sequence[BackendRun], meter: NoiseMeter, pool: ServicePool
) -> list[Diagnostic]:
    """Returns the best evidence there is, and the majority's vote. Expected outputs need neither."""
    split = check.split
    # A pair without differences has only lost too much, which is no engine's fault.
    if not check.groups or not (differing := [pair.labels for pair in check.pairs if pair.differences]):
        return []
    # Every witness reads the export, which has no state.
    if workload.model.native and workload.model.native.settings.get("state"):
        return []
    running = [one for one in backends if one.prepared and one.label not in workload.other_models]
    exported = [one.label for one in running if one.opener.artifact.format == "onnx"]
    if split and 0 < len(exported) < len(running) and export_differs(workload, split.input_set, meter, pool):
        return [Note.EXPORT_DIFFERS.of(*exported)]
    notes = []
    if not workload.expected:
        engines = {one.label: family_of(one.engine) for one in backends if one.client}
        best = next(filter(None, _by_better_results(workload, split, engines, meter)), None) if split else None
        notes = [*filter(None, (best or _by_layers(check, workload, engines), majority(check.groups, engines)))]
    converters = {one.label: one.prepared.converter for one in backends if one.prepared and one.prepared.converter}

    def importers(labels: Sequence[str]) -> list[str]:
        return [f"{converters[label]} for {label}" for label in labels if label in converters]

    # An engine that reads the model through an importer is never blamed alone.
    pair = split.pair if split else differing[0]
    if not notes and (named := importers(pair)):
        return [Note.THROUGH_IMPORTER.of(*filter(converters.get, pair), importers=named)]
    return [replace(note, facts={**note.facts, "importers": importers(note.backends)}) for note in notes]
