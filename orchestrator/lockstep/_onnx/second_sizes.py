"""Looks for other sizes of a model's symbolic dimensions that it accepts."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from lockstep._base.errors import UsageError
from lockstep._config.specs import ShapeRequest
from lockstep._onnx.model import Model, ModelInput
from lockstep._onnx.shapes import Shapes, axis_name, is_batch, resolve_shapes, size_from_weights

# An image side that changes by this much still suits every stride up to it.
_LARGEST_STRIDE = 64
# This says why the model does not accept these shapes, or gives an empty string if it does.
Refusal = Callable[[Shapes], str]


@dataclass(frozen=True)
class OtherSize:
    shapes: Shapes
    # These are the dimensions that differ from the first shapes.
    sizes: Mapping[str, int]


@dataclass(frozen=True)
class FixedSize:
    name: str
    size: int
    reason: str


@dataclass(frozen=True)
class Dimension:
    name: str
    size: int
    is_batch: bool
    is_image_side: bool
    is_set_by_weights: bool


def symbolic_dimensions(model: Model, shapes: Shapes) -> list[Dimension]:
    axes = defaultdict(list)
    for spec in model.inputs:
        for index, dim in enumerate(spec.dims or ()):
            # A sum follows its terms, and some exporters give a fixed size a name such as '12'.
            if isinstance(dim, str) and "+" not in dim and not dim.isdecimal():
                axes[axis_name(spec, index)].append((spec, index))
    found = []
    for name, places in axes.items():
        spec, index = places[0]
        of_batch = any(is_batch(*place) for place in places)
        is_sequence = any(word in name.lower() for word in ("seq", "len", "token"))
        is_side = len(spec.dims or ()) >= 4 and not of_batch and not is_sequence
        by_weights = any(size_from_weights(model, *place) for place in places)
        found.append(Dimension(name, shapes.by_input[spec.name][index], of_batch, is_side, by_weights))
    return found


def _second_sizes(dimension: Dimension) -> list[int]:
    """Lists sizes to try. Smaller ones come first, since they cost less and stay inside tables of positions."""
    size = dimension.size
    if size <= 2:
        return [size + 1, 4]
    if dimension.is_image_side and size >= 2 * _LARGEST_STRIDE:
        return [size - _LARGEST_STRIDE, size // 2, size - 1, size + 1, 2 * size]
    if dimension.is_image_side:
        return [2 * size, max(size // 2, 2), size - 1, size + 1, size + _LARGEST_STRIDE]
    # A multiple would also pass a Reshape that holds the size, and so shows nothing.
    return [size * 3 // 4, max(size // 2, 2), size - 1, size + 1, size * 3 // 2]


def _third_sizes(dimension: Dimension) -> list[int]:
    """Lists odd sizes first, since those leave a remainder in a kernel that works in blocks."""
    size = dimension.size
    return [5, 8] if size <= 2 else [size + 1 | 1, size // 2 | 1, size + _LARGEST_STRIDE, max(size // 2, 2)]


def resized_shapes(model: Model, shapes: Shapes, sizes: Mapping[str, int]) -> Shapes:
    def sizes_of(spec: ModelInput) -> Iterator[int]:
        for index, old in enumerate(shapes.by_input[spec.name]):
            dim = spec.dims[index] if spec.dims else old
            if isinstance(dim, int):
                yield old
            elif "+" in dim:
                terms = [term.strip() for term in dim.split("+")]
                yield old + sum(sizes[term] - shapes.dims[term] for term in terms if term in sizes)
            else:
                yield sizes.get(axis_name(spec, index), old)

    request = ShapeRequest({spec.name: tuple(sizes_of(spec)) for spec in model.inputs})
    return resolve_shapes(model, request, "a second size")


# Dimensions may have to stay equal, or to keep a sum, without the file saying so. Each key groups those that change
# together, and is tried on those for which the keys before it found nothing.
_GROUPINGS: Sequence[Callable[[Dimension], Hashable]] = (
    lambda one: (one.size, one.is_batch),
    lambda one: one.size,
    lambda one: one.is_batch,
    lambda one: one.name,
)


class _Search:
    def __init__(self, model: Model, shapes: Shapes, refusal: Refusal) -> None:
        self._model, self._shapes, self._refusal = model, shapes, refusal
        self._tried: list[Mapping[str, int]] = []
        # This holds, for each dimension, why the first size that was tried for it failed.
        self.reasons: dict[str, str] = {}

    def first_accepted(
        self, group: Sequence[Dimension], sizes_for: Callable[[Dimension], list[int]]
    ) -> OtherSize | None:
        for candidate in zip(*map(sizes_for, group), strict=False):
            sizes = {one.name: size for one, size in zip(group, candidate, strict=True)}
            if sizes in self._tried or any(sizes[one.name] == one.size for one in group):
                continue
            self._tried.append(sizes)
            try:
                resized = resized_shapes(self._model, self._shapes, sizes)
                reason = self._refusal(resized)
            except UsageError as error:
                reason = str(error)
            if not reason:
                return OtherSize(resized, sizes)
            for name, size in sizes.items():
                self.reasons.setdefault(name, f"it fails at {size}: {reason}")
        return None


def other_sizes(
    model: Model, shapes: Shapes, names: Collection[str], refusal: Refusal, *, with_third: bool = False
) -> tuple[list[OtherSize], list[FixedSize]]:
    """Returns shapes in which each of the named dimensions has a second size, and those that have none."""
    wanted = [one for one in symbolic_dimensions(model, shapes) if one.name in names]
    left = [one for one in wanted if not one.is_set_by_weights]
    search = _Search(model, shapes, refusal)
    seconds, thirds = list[OtherSize](), list[OtherSize]()
    for key in _GROUPINGS:
        groups = defaultdict(list)
        for dimension in left:
            groups[key(dimension)].append(dimension)
        for group in groups.values():
            if second := search.first_accepted(group, _second_sizes):
                seconds.append(second)
                left = [one for one in left if one not in group]
                if with_third and (third := search.first_accepted(group, _third_sizes)):
                    thirds.append(third)
    fixed = [FixedSize(x.name, x.size, "its first layer's weights set it") for x in wanted if x.is_set_by_weights]
    return seconds + thirds, fixed + [FixedSize(one.name, one.size, search.reasons[one.name]) for one in left]
