"""Makes the input sets for each batch size that the search tries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lockstep._onnx.shapes import is_batch
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors

_SIZES = (4, 16, 64)
_MOST_SETS = 4
_MOST_BYTES = 256 << 20


@dataclass(frozen=True)
class Batching:
    size: int
    # The calls go through these.
    requests: Sequence[Tensors]
    # This gives the index of each among the workload's input sets. A request from streamed data may have none.
    input_sets: Sequence[int | None]
    # They differ in size.
    is_mix: bool = False


def _batch_axes(workload: Workload) -> dict[str, tuple[int, int | str]]:
    """Returns the axis and the declared size of each input that has a batch."""
    inputs = workload.model.inputs
    return {x.name: (axis, dim) for x in inputs for axis, dim in enumerate(x.dims or ()) if is_batch(x, axis)}


def own_batching(workload: Workload) -> Batching:
    """Returns the batch that the case was asked for, with its mix or else with the input sets that have its shape."""
    alike = [
        index
        for index, inputs in enumerate(workload.input_sets)
        if index not in workload.extra_sets and workload.shapes_of(inputs) is workload.shapes
    ]
    axes = sorted(_batch_axes(workload).items(), key=lambda item: isinstance(item[1][1], int))
    size = next((workload.shapes.by_input[name][axis] for name, (axis, _) in axes), 1)
    if mix := workload.mix:
        order = mix.order(workload.spec.inputs.seed)
        return Batching(max(size, 1), [mix.requests[x] for x in order], [workload.request_sets[x] for x in order], True)
    return Batching(max(size, 1), [workload.input_sets[index] for index in alike[:_MOST_SETS]], alike[:_MOST_SETS])


def why_one_batch(workload: Workload, own: Batching) -> str:
    """Says why no other batch size is tried, or returns nothing if others are."""
    free = {name: dim for name, (_, dim) in _batch_axes(workload).items() if isinstance(dim, str)}
    asked = workload.spec.inputs.shape
    if not free:
        return "the model has no symbolic batch"
    if workload.mix and not asked.batch_size:
        return "the requests differ in size; --batch-size pads each batch of texts or recordings to its longest"
    if asked.batch_size or own.size > 1 or asked.shapes.keys() & free.keys() or asked.dims.keys() & free.values():
        return "the batch size was given"
    return "the expected outputs are for one batch size" if workload.expected else ""


def larger_batchings(workload: Workload, own: Batching) -> Iterator[tuple[Batching, Workload]]:
    """Yields each size, and the workload with the sets of all sizes so far. Their rows are those of the own sets."""
    axes = {name: axis for name, (axis, dim) in _batch_axes(workload).items() if isinstance(dim, str)}
    rows = own.requests
    workload = replace(workload, first_added_set=len(workload.input_sets))
    for size in _SIZES:
        if size * sum(array.nbytes for array in rows[0].values()) > _MOST_BYTES:
            return
        first = len(workload.input_sets)
        for start, inputs in enumerate(rows):
            taken = [rows[(start + row) % len(rows)] for row in range(size)]
            stacked = {name: np.concatenate([one[name] for one in taken], axis) for name, axis in axes.items()}
            workload = workload.with_set({**inputs, **stacked}, f"a batch of {size}")
        yield Batching(size, workload.input_sets[first:], range(first, len(workload.input_sets))), workload
