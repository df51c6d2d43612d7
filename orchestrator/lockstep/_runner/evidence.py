"""Looks for evidence of which side of a mismatch is wrong."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from lockstep._base.cache import scratch_folder
from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.tensor_files import read_npz, write_npz
from lockstep._check.cross_check import Split
from lockstep._check.truth import farther_side, majority
from lockstep._engines.discovery import family_of, plain_engine
from lockstep._onnx.evaluator import evaluate
from lockstep._onnx.model import Model
from lockstep._onnx.precision import is_quantized
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.noise_meter import NoiseMeter
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors

# ONNX's evaluator is written in Python, so only small models are worth waiting for.
_LARGEST_EVALUATED_BYTES, _EVALUATOR_S = 8 << 20, 10
# One side must be this many times as near as the other. A float model is itself some way from its int8 form.
_RATIO, _RATIO_TO_FLOAT = 5, 2


def _in_float64(model: Model, inputs: Tensors) -> Tensors | None:
    if model.size_bytes + sum(array.nbytes for array in inputs.values()) <= _LARGEST_EVALUATED_BYTES:
        with scratch_folder() as folder, contextlib.suppress(BackendFailure, UsageError):
            write_npz(folder / "in.npz", inputs)
            evaluate(model.files[0].path, folder / "in.npz", folder / "out.npz", _EVALUATOR_S, in_float64=True)
            return read_npz(folder / "out.npz", "its outputs")
    return None


def _by_better_results(
    workload: Workload, split: Split, backends: Sequence[BackendRun], engines: Mapping[str, str], meter: NoiseMeter
) -> Iterator[Diagnostic | None]:
    """Tries float64, unoptimised and float-model references in turn."""

    def ask(found: Tensors | None, title: str, ratio: float = _RATIO) -> Diagnostic | None:
        truth = found.get(split.output) if found else None
        return None if truth is None else farther_side(split.outputs, split.pair, truth, title, ratio)

    model, other = (workload.model_for(label, split.input_set) for label in split.pair)
    if model.sha256 != other.sha256 or not model.files:
        return  # Each of two models has a truth of its own.
    inputs, plain = workload.input_sets[split.input_set], plain_engine().name
    yield ask(_in_float64(model, inputs), "a float64 run of ONNX's reference evaluator")
    if plain in map(engines.get, split.pair):
        blame = ask(meter.plain_run(model, inputs), f"a run of {plain} with no optimisation")
        # That run shares its engine's kernels, so it counts only against that engine.
        yield blame if blame and plain in map(engines.get, blame.backends) else None
    for backend in backends if is_quantized(model.graph) else ():
        if not is_quantized(backend.model.graph):
            given = (answer.outputs for answer in backend.answers if answer.input_set == split.input_set)
            yield ask(next(given, None), f"the float model's result on {backend.label}", _RATIO_TO_FLOAT)


def who_is_wrong(
    workload: Workload, split: Split, backends: Sequence[BackendRun], meter: NoiseMeter
) -> list[Diagnostic]:
    """Returns the best evidence there is, and the majority's vote. Expected outputs need neither."""
    notes = []
    if not workload.expected:
        engines = {one.label: family_of(one.engine) for one in backends if one.client}
        best = next(filter(None, _by_better_results(workload, split, backends, engines, meter)), None)
        notes = [*filter(None, (best, majority(split.groups, engines)))]
    converters = {one.label: one.prepared.converter for one in backends if one.prepared and one.prepared.converter}

    def importers(labels: Sequence[str]) -> list[str]:
        return [f"{converters[label]} for {label}" for label in labels if label in converters]

    # An engine that reads the model through an importer is never blamed alone.
    if not notes and (named := importers(split.pair)):
        return [Note.THROUGH_IMPORTER.of(*filter(converters.get, split.pair), importers=named)]
    return [replace(note, facts={**note.facts, "importers": importers(note.backends)}) for note in notes]
