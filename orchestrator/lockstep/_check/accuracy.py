"""Adds up top-1, top-5 and a user's own metric, batch by batch."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lockstep._base.diagnostics import Diagnostic, Finding
from lockstep._base.errors import UsageError
from lockstep._base.text import shape_text
from lockstep._check.blocks import blocks
from lockstep._check.metric import Metric
from lockstep._config.specs import CheckSpec
from lockstep._schema.outputs import Accuracy
from lockstep_proto._tensors import Array

# Rounding must not decide a gate that is met exactly.
SLACK = 1e-9


def class_scores(output: Array, rows: int) -> Array | None:
    """Returns the output with a row for each sample and a column for each class, or None if it holds no scores."""
    output = output[None] if rows == output.ndim == 1 else output  # A model with no batch gives one axis.
    sizes = [size for size in output.shape[1:] if size != 1]
    is_scores = output.shape[:1] == (rows,) and len(sizes) == 1 and output.dtype.name not in ("bool", "int32", "int64")
    return output.reshape(rows, -1) if is_scores else None


def predictions(output: Array, rows: int) -> Array | None:
    """Returns each sample's class, from scores or from an output that names it. Scores that hold NaN give -1."""
    if (scores := class_scores(output, rows)) is not None and scores.size:
        classes, best = np.zeros(rows, np.int64), np.full(rows, -np.inf)
        for (at, columns), [block] in blocks(scores):
            top = block.max(1)  # This is NaN if any score is.
            classes[at] = np.where(top > best[at], columns.start + block.argmax(1), classes[at])
            best[at] = np.maximum(best[at], top)
        return np.where(np.isnan(best), -1, classes)
    return output.reshape(rows) if output.size == rows and output.dtype.kind in "iu" else None


def _classes(labels: Sequence[Any], count: int | None) -> Array:
    given = np.asarray(labels).reshape(len(labels), -1)
    if given.shape[1] == count and np.isin(given, (0, 1)).all() and (given.sum(1) == 1).all():
        given = given.argmax(1)[:, None]  # The labels are one-hot.
    if given.shape[1] != 1 or not (given == np.floor(given)).all():
        raise UsageError(f"top-1 needs a whole number as each label, not {labels[0]}: --metric takes any")
    if outside := [int(label) for label in given[:, 0] if not 0 <= label < (count or math.inf)]:
        last = f" to {count - 1}" if count else ""
        raise UsageError(f"the label {outside[0]} is none of the model's classes, which count from 0{last}")
    return given[:, 0].astype(np.int64)


class _RowFile:
    """Keeps rows on disk, since a metric such as F1 needs them all at once."""

    def __init__(self) -> None:
        self._file, self._rows = tempfile.TemporaryFile(), 0  # noqa: SIM115
        self._first: Array | None = None

    def add(self, rows: Array) -> None:
        self._first = rows[:0] if self._first is None else self._first
        if rows.shape[1:] != self._first.shape[1:]:
            raise UsageError("--metric needs outputs and labels that have one shape for every sample")
        self._file.write(rows.astype(self._first.dtype).tobytes())
        self._rows += len(rows)

    def whole(self) -> Array:
        assert self._first is not None
        with self._file:
            self._file.flush()
            shape = (self._rows, *self._first.shape[1:])
            return np.memmap(self._file, self._first.dtype, "c", shape=shape) if math.prod(shape) else np.zeros(shape)


class AccuracyCounter:
    def __init__(self, scores: str, metric: Metric | None) -> None:
        """Starts at zero. `scores` names the output that holds the class scores."""
        self._scores, self._metric = scores, metric
        self._samples = 0
        self._hits: dict[str, int] = {}
        # This is keyed by output, and by None for the labels.
        self._row_files: dict[str | None, _RowFile] = defaultdict(_RowFile)

    def add(self, outputs: Mapping[str, Array], first: Array | None, rows: int, labels: Sequence[Any] | int) -> None:
        """Counts as many of a batch's `rows` as there are labels. Without labels, pass that count instead.

        `first` holds the first backend's scores, unless this is that backend.
        """
        count = labels if isinstance(labels, int) else len(labels)
        self._samples += count
        ours, theirs = (None if one is None else predictions(one, rows) for one in (outputs.get(self._scores), first))
        if ours is not None and theirs is not None:
            self._count("agreement", (ours == theirs)[:count])
        if isinstance(labels, int):
            return
        if self._metric:
            for name, array in outputs.items():
                if array.shape[:1] != (rows,):
                    raise UsageError(f"--metric needs a row for each sample, but {name!r} is {shape_text(array.shape)}")
                self._row_files[name].add(array[:count])
            self._row_files[None].add(np.asarray(labels))
        elif ours is not None:
            self._add_ranks(ours[:count], class_scores(outputs[self._scores], rows), labels)
        elif first is None and self._scores in outputs:
            shape = shape_text(outputs[self._scores].shape)
            remedy = "pass --output-name, or --metric"
            raise UsageError(f"top-1 needs a score for each class, but {self._scores!r} is {shape}: {remedy}")
        else:  # The shape differs from the reference's, which the cross-check reports.
            self._count("top1", np.zeros(count, bool))

    def _add_ranks(self, predicted: Array, scores: Array | None, labels: Sequence[Any]) -> None:
        truth = _classes(labels, None if scores is None else scores.shape[1])
        self._count("top1", predicted == truth)
        if scores is not None:
            scores = scores[: len(truth)]
            own = np.take_along_axis(scores, truth[:, None], 1)
            # Among equals the lowest index wins, as for argmax, so that a constant output earns nothing.
            ahead = (scores > own) | ((scores == own) & (np.arange(scores.shape[1]) < truth[:, None]))
            self._count("top5", (ahead.sum(1) < 5) & (predicted >= 0))

    def _count(self, name: str, hits: Array) -> None:
        self._hits[name] = self._hits.get(name, 0) + int(hits.sum())

    def result(self) -> Accuracy | None:
        found = Accuracy(samples=self._samples, **{name: hits / self._samples for name, hits in self._hits.items()})
        if self._metric:
            outputs = {name: rows.whole() for name, rows in self._row_files.items() if name is not None}
            value = self._metric.of(outputs, self._row_files[None].whole())
            found.metric = value if math.isfinite(value) else None
        return found if self._hits or self._metric else None


def score_of(found: Accuracy | None, metric: str | None) -> float | None:
    return (found.metric if metric else found.top1) if found else None


def score_text(value: float, metric: str | None) -> str:
    return f"{value:.6g}" if metric else f"{value:.2%}"


def missed_gates(
    found: Mapping[str, Accuracy | None], first: str, gated: Sequence[str], check: CheckSpec, metric: str | None
) -> list[Diagnostic]:
    """Returns a finding for each gate that is missed. `found` is keyed by label, and a drop counts from `first`."""
    findings, best = [], score_of(found.get(first), metric)
    least, most_drop = check.limit("min_accuracy"), check.limit("max_drop")
    for label in gated if check.has_gates else ():
        if (score := score_of(found[label], metric)) is None:
            findings.append(Finding.NO_SCORE.of(label, metric=metric or "top-1"))
            continue
        facts: dict[str, Any] = {"metric": metric or "top-1", "score": score_text(score, metric)}
        if least is not None and score < least - SLACK:
            findings.append(Finding.LOW_ACCURACY.of(label, least=score_text(least, metric), **facts))
        if most_drop is not None and best is not None and best - score > most_drop + SLACK:
            findings.append(Finding.ACCURACY_DROP.of(label, reference=first, best=score_text(best, metric), **facts))
    return findings
