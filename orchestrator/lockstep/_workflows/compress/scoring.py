"""Measures a stage's accuracy, and how far its outputs are from the baseline's."""

import contextlib
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep._base.progress import Update
from lockstep._check.accuracy import AccuracyCounter
from lockstep._check.metric import Metric
from lockstep._config.specs import CaseSpec, ShapeRequest
from lockstep._engines.backends import Backend
from lockstep._onnx.model import Model
from lockstep._onnx.shapes import resolve_shapes
from lockstep._runtime.client import Client
from lockstep._runtime.session import Session
from lockstep._schema.compression import Stage
from lockstep._workflows.compress.data import Row, batched, mask_name
from lockstep_proto._tensors import Tensors

Infer = Callable[[Tensors], Tensors]
# Where the batch is free, samples go to the engine about this many bytes at a time.
_BATCH_BYTES = 1 << 20
_LARGEST_BATCH = 128


def _count(inputs: Tensors) -> int:
    return len(next(iter(inputs.values())))


def filled_up(inputs: Tensors, size: int, start: int = 0) -> Tensors:
    """Returns `size` rows from `start` on, with repeats of the last where they run out."""
    order = np.minimum(np.arange(start, start + size), _count(inputs) - 1)
    return {name: array[order] for name, array in inputs.items()}


def in_chunks(one: Infer, size: int) -> Infer:
    """Takes any number of rows, with a model that was prepared for `size`. Raises BackendFailure."""

    def infer(inputs: Tensors) -> Tensors:
        if (count := _count(inputs)) == size:
            return one(inputs)
        parts = [one(filled_up(inputs, size, start)) for start in range(0, count, size)]
        return {
            name: np.concatenate([part[name] for part in parts])[:count]
            if all(part[name].shape == (size, *parts[0][name].shape[1:]) for part in parts)
            else parts[0][name]
            for name in parts[0]
        }

    return infer


@contextlib.contextmanager
def running(model: Model, like: Tensors, backend: Backend, client: Client, spec: CaseSpec) -> Iterator[Infer]:
    """Prepares a model for inputs of the shapes of `like`, and times nothing."""
    dims = resolve_shapes(model, ShapeRequest({name: array.shape for name, array in like.items()})).dims
    fields: dict[str, Any] = {"dims": dims, "threads": spec.timing.threads, "device": spec.timing.device}
    artifact = model.artifact_for(client.description.formats)
    try:
        with Session(client, backend, artifact, like, outputs=model.picked_outputs, **fields) as session:
            session.check_can_run()
            yield in_chunks(session.infer, _count(like))
    finally:
        client.release(blobs=True)


def shared_batch(model: Model) -> int | str | None:
    """Returns the size or symbol that all inputs and outputs start with, if there is one."""
    firsts = {(one.dims or (0,))[0] for one in model.inputs}
    firsts |= {next(iter(model.graph.dimensions(name)), 0) for name in model.outputs}
    return (firsts.pop() or None) if len(firsts) == 1 else None


def widest_batch(model: Model, inputs: Tensors) -> int:
    """Returns a multiple of the given inputs' batch, if the model takes any and gives a row for each sample."""
    if not isinstance(shared_batch(model), str):
        return _count(inputs)
    # A token grows into hundreds of floats.
    size = sum(array.nbytes * (1 if array.dtype.kind == "f" else 128) for array in inputs.values())
    return _count(inputs) * max(min(_BATCH_BYTES // size, _LARGEST_BATCH // _count(inputs)), 1)


@dataclass
class Scorer:
    """Scores models. The first that it is given is the baseline, whose outputs it keeps on disk."""

    rows: Iterable[Row]
    batch_size: int
    # This names the output that accuracy is counted on.
    scores: str
    metric: Metric | None
    has_labels: bool
    compares_top1: bool

    def __post_init__(self) -> None:
        self._baseline = tempfile.TemporaryFile()  # noqa: SIM115
        self._names: list[str] = []

    def close(self) -> None:
        self._baseline.close()

    def _of_baseline(self, outputs: Tensors, *, is_baseline: bool) -> Tensors:
        if not is_baseline:
            return {name: np.load(self._baseline) for name in self._names}
        self._names = [*outputs]
        for array in outputs.values():
            np.save(self._baseline, array)
        return outputs

    def score(self, name: str, infer: Infer, update: Update) -> Stage:
        counter, is_baseline, done = AccuracyCounter(self.scores, self.metric), not self._names, 0
        errors, norms = defaultdict[str, float](float), defaultdict[str, float](float)
        self._baseline.seek(0)
        for batch in batched(self.rows, self.batch_size):
            outputs = infer(batch.inputs)
            first = self._of_baseline(outputs, is_baseline=is_baseline)
            labels = batch.labels if self.has_labels else batch.count
            baseline_scores = first[self.scores] if self.compares_top1 and not is_baseline else None
            counter.add(outputs, baseline_scores, batch.count, labels)
            for output, theirs in first.items():
                if theirs.dtype.kind == "f" and outputs[output].shape == theirs.shape:
                    kept = np.abs(theirs, dtype=np.float64) < 1e30
                    if (mask := mask_name(batch.inputs, 2)) and theirs.shape[:-1] == batch.inputs[mask].shape:
                        kept &= batch.inputs[mask][..., None] != 0
                    errors[output] += float(np.square(outputs[output][kept].astype(np.float64) - theirs[kept]).sum())
                    norms[output] += float(np.square(theirs[kept], dtype=np.float64).sum())
            done += batch.count
            update(f"{done:,} samples", None)
        found = {output: math.sqrt(error / (norms[output] or 1)) for output, error in errors.items()}
        finite = {output: error for output, error in found.items() if math.isfinite(error)}
        return Stage(
            name=name,
            accuracy=counter.result(),
            rel_rms=max(finite.values(), default=None) if len(finite) == len(found) else None,
            not_finite=[output for output in found if output not in finite],
        )
