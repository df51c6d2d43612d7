"""Chooses the second size of each symbolic dimension, for --thorough."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from lockstep._base.errors import UsageError
from lockstep._base.text import listed
from lockstep._config.specs import ShapeRequest
from lockstep._onnx.model import Model, ModelInput
from lockstep._onnx.shapes import Shapes, is_batch, is_symbol, resolve_shapes, size_from_weights
from lockstep._onnx.validity import why_not_for

# An image side that changes by this much still suits every stride up to it.
_LARGEST_STRIDE = 64
_MOST_CHANNELS = 4


@dataclass(frozen=True)
class SecondSize:
    shapes: Shapes
    # An example is `batch=2`.
    title: str


@dataclass(frozen=True)
class _Axis:
    spec: ModelInput
    index: int
    dim: str

    @property
    def name(self) -> str:
        return self.dim if is_symbol(self.dim) else f"{self.spec.name}[{self.index}]"

    @property
    def is_batch(self) -> bool:
        return is_batch(self.spec, self.index)

    @property
    def is_in_image(self) -> bool:
        is_sequence = any(word in self.dim.lower() for word in ("seq", "len", "token"))
        return len(self.spec.dims or ()) >= 4 and not self.is_batch and not is_sequence


def _groups(model: Model, shapes: Shapes) -> list[tuple[int, list[_Axis]]]:
    """Returns the axes that change together, with their size. Axes of one size may have to stay equal."""
    axes = [
        _Axis(spec, index, dim)
        for spec in model.inputs
        for index, dim in enumerate(spec.dims or ())
        # A sum follows its terms, and some exporters give a fixed size a name such as '12'.
        if isinstance(dim, str) and "+" not in dim and not dim.isdecimal()
    ]
    sizes = {axis: shapes.by_input[axis.spec.name][axis.index] for axis in axes}
    fixed = {
        axis.name
        for axis in axes
        if size_from_weights(model, axis.spec, axis.index) or (axis.is_in_image and sizes[axis] <= _MOST_CHANNELS)
    }
    batches, groups = {axis.name for axis in axes if axis.is_batch}, defaultdict(list)
    for axis in axes:
        if axis.name not in fixed:
            groups[sizes[axis], axis.name in batches].append(axis)
    return [(size, group) for (size, _), group in groups.items()]


def _candidates(size: int, axes: Sequence[_Axis]) -> list[int]:
    """Lists sizes to try. Smaller ones come first, since they cost less and stay inside tables of positions."""
    if size <= 2:
        return [size + 1]
    if any(axis.is_in_image for axis in axes):
        return [size - _LARGEST_STRIDE, size // 2] if size >= 2 * _LARGEST_STRIDE else [2 * size]
    return [*dict.fromkeys([size * 3 // 4, max(size // 2, 2)])]


def _resized(model: Model, shapes: Shapes, axes: Collection[_Axis], size: int) -> Shapes:
    changed = {axis.name for axis in axes}

    def sizes_of(spec: ModelInput) -> Iterator[int]:
        for index, old in enumerate(shapes.by_input[spec.name]):
            dim = spec.dims[index] if spec.dims else old
            if isinstance(dim, str) and "+" in dim:
                terms = [term.strip() for term in dim.split("+")]
                yield old + sum(size - shapes.dims[term] for term in terms if term in changed)
            else:
                yield size if isinstance(dim, str) and _Axis(spec, index, dim).name in changed else old

    return resolve_shapes(
        model, ShapeRequest({spec.name: tuple(sizes_of(spec)) for spec in model.inputs}), "--thorough"
    )


def second_sizes(model: Model, shapes: Shapes, notes: list[str]) -> list[SecondSize]:
    """Returns one set of shapes for each group of dimensions. The notes say which groups have none."""
    if not (groups := _groups(model, shapes)):
        notes.append("--thorough adds no input set, since the model has no symbolic dimension that is free to change")
        return []
    # Shape inference that rejects the first sizes too says nothing of the second.
    is_inferable, found = why_not_for(model, shapes.by_input) is None, []
    for size, axes in groups:
        names, reasons = [*dict.fromkeys(axis.name for axis in axes)], []
        for candidate in _candidates(size, axes):
            try:
                resized = _resized(model, shapes, axes, candidate)
                reason = why_not_for(model, resized.by_input) if is_inferable else None
            except UsageError as error:
                reason = str(error)
            if not reason:
                found.append(SecondSize(resized, ", ".join(f"{name}={candidate}" for name in names)))
                break
            reasons.append(f"the model does not accept {candidate}: {reason}")
        else:
            notes.append(f"--thorough checks no second size of {listed(names)}, since {reasons[0]}")
    return found
