"""Reads the calibration, training and test data row by row."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep._base.diagnostics import Diagnostic
from lockstep._base.errors import UsageError
from lockstep._config.specs import CaseSpec
from lockstep._data.batches import Batch, Batches
from lockstep._data.kinds import data_kind
from lockstep._models.processors import ServiceProcessors
from lockstep._onnx.model import Model
from lockstep._runtime.pool import ServicePool
from lockstep._workload.loading import samples_for
from lockstep_proto._tensors import Array, Tensors

# A row is one sample's inputs, with its label or None.
Row = tuple[Tensors, Any]
_NO_BATCH = "to be compressed, a model must have the batch as the first axis of every input"


def mask_name(inputs: Tensors, rank: int) -> str | None:
    """Returns the input that marks a sequence's padding with zeros. What a model gives there is never used."""
    return next((name for name, array in inputs.items() if "mask" in name.lower() and array.ndim == rank), None)


def rows_of(inputs: Tensors, count: int) -> Iterator[Tensors]:
    if len({array.shape[:1] for array in inputs.values()}) != 1 or any(not x.ndim for x in inputs.values()):
        raise UsageError(_NO_BATCH)
    return ({name: array[index, ...] for name, array in inputs.items()} for index in range(count))


def batched(rows: Iterable[Row], size: int) -> Iterator[Batch]:
    """Yields batches of `size` rows, of which the last may be smaller."""
    rest = iter(rows)
    while taken := list(itertools.islice(rest, size)):
        inputs = {name: np.stack([row[name] for row, _ in taken]) for name in taken[0][0]}
        yield Batch(inputs, len(taken), [label for _, label in taken], "")


class Dataset:
    def __init__(
        self,
        flag: str,
        spec: CaseSpec,
        model: Model,
        folders: Sequence[Path],
        services: ServicePool,
        notes: list[Diagnostic],
    ) -> None:
        """Opens the data that `spec` names as its inputs. `flag` is what the user calls it."""
        self.flag, self._spec = flag, spec
        with self._under_its_name():
            self._samples = samples_for(spec, data_kind(spec, model), model, folders, notes)
            self._batches = Batches(self._samples, spec, model, folders, ServiceProcessors(services), notes)
        self.has_labels, self.shapes = self._batches.has_labels, self._batches.shapes
        if any(shape[:1] != (self._batches.size,) for shape in self.shapes.by_input.values()):
            raise UsageError(_NO_BATCH)

    @contextlib.contextmanager
    def _under_its_name(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(str(error).replace("--inputs", self.flag)) from error

    def _rows(self, batches: Iterable[Batch]) -> Iterator[Row]:
        with self._under_its_name():
            for batch in batches:
                yield from zip(rows_of(batch.inputs, batch.count), batch.labels, strict=True)

    def __iter__(self) -> Iterator[Row]:
        return self._rows(self._batches)

    def shuffled(self, first: int) -> Iterator[Row]:
        """Yields rows in random order for as long as they are asked for, since files are often sorted by class.

        Each pass decodes only those that it has drawn: `first` of them, and then twice as many each time.
        """
        with self._under_its_name():
            order = np.random.default_rng(self._spec.inputs.seed).permutation(sum(1 for _ in self._samples.read()))
        while len(order):
            drawn, order, first = set(order[:first].tolist()), order[first:], 2 * first
            yield from self._rows(self._batches.only(drawn))

    def summary(self) -> str:
        return self._batches.summary()


@dataclass(frozen=True)
class RowFile:
    """Holds rows on disk, as the tools read them."""

    folder: Path
    count: int
    layout: Mapping[str, Array]

    def __iter__(self) -> Iterator[Row]:
        arrays = self.arrays()
        return ((row, None) for row in rows_of(arrays, self.count))

    def arrays(self) -> dict[str, Array]:
        return {
            name: np.memmap(self.folder / f"{index}.bin", like.dtype, "r", shape=(self.count, *like.shape))
            for index, (name, like) in enumerate(self.layout.items())
        }


def spool(rows: Iterable[Tensors], folder: Path, what: str, *, is_real: bool = True) -> RowFile:
    folder.mkdir(parents=True, exist_ok=True)
    first: Tensors = {}
    count = 0
    with contextlib.ExitStack() as stack:
        files: list[Any] = []
        for count, row in enumerate(rows, 1):
            first = first or row
            files = files or [stack.enter_context((folder / f"{index}.bin").open("wb")) for index in range(len(row))]
            for file, (name, array) in zip(files, row.items(), strict=True):
                if array.shape != first[name].shape:
                    raise UsageError(f"{what}: sample {count} has another shape for {name!r} than the first")
                if array.dtype.kind == "f" and not np.isfinite(array).all():
                    raise UsageError(f"{what}: a sample holds NaN or infinity in {name!r}")
                file.write(array.tobytes())
    inputs = [{"dtype": array.dtype.name, "shape": array.shape} for array in first.values()]
    mask = [*first].index(name) if (name := mask_name(first, 1) or "") else None
    layout = {"count": count, "is_real": is_real, "inputs": inputs, "mask": mask}
    (folder / "rows.json").write_text(json.dumps(layout), encoding="utf-8")
    return RowFile(folder, count, first)
