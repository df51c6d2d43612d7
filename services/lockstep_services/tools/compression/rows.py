"""Reads the samples that the orchestrator has spooled."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

Tensors = Sequence[Any]
# This bounds the activations that are alive at once.
_BATCH_ELEMENTS = 1 << 19
_LARGEST_BATCH = 64


class Rows:
    """Reads samples from one file of rows for each input, only as they are needed."""

    def __init__(self, folder: Path) -> None:
        layout = json.loads((folder / "rows.json").read_text(encoding="utf-8"))
        self.count: int = layout["count"]
        # This is false for generated inputs, which say nothing of what the model will meet.
        self.is_real: bool = layout["is_real"]
        self._mask: int | None = layout["mask"]
        self._arrays = [
            np.memmap(folder / f"{index}.bin", one["dtype"], "r", shape=(self.count, *one["shape"]))
            for index, one in enumerate(layout["inputs"])
        ]
        self._batch_size = min(max(_BATCH_ELEMENTS // self._elements(), 1), _LARGEST_BATCH)

    def _elements(self) -> int:
        # A token grows into hundreds of floats.
        return sum(array[0].size * (1 if array.dtype.kind == "f" else 256) for array in self._arrays) or 1

    def take(self, indices: Sequence[int]) -> Tensors:
        return [torch.from_numpy(np.array(array[list(indices)])) for array in self._arrays]

    def unpadded(self, output: Any, batch: Tensors) -> Any:
        """Drops the padding's vectors from an output that has a vector for each token."""
        is_by_token = self._mask is not None and output.shape[:-1] == batch[self._mask].shape
        return output[batch[self._mask or 0] != 0] if is_by_token else output

    def batches(self, limit: int | None = None) -> Iterator[Tensors]:
        """Yields the rows in batches. A limited number is spread over all the rows, which may be sorted by class."""
        count, size = min(limit or self.count, self.count), self._batch_size
        indices = [number * self.count // count for number in range(count)]
        return (self.take(indices[start : start + size]) for start in range(0, count, size))
