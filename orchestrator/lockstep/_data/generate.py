"""Generates seeded inputs that are valid for the graph that reads them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx

from lockstep._base.errors import UsageError
from lockstep._config.distributions import Distribution
from lockstep._config.specs import CaseSpec
from lockstep._data.fitting import fitted
from lockstep._data.related_inputs import length_of_other, switch_value
from lockstep._data.wide_range import large_spread, wide_spread
from lockstep._onnx.domains import input_domain
from lockstep._onnx.graph import Graph, attribute
from lockstep._onnx.model import Model, ModelInput
from lockstep._onnx.shapes import Shapes
from lockstep._onnx.value_flow import MOVES
from lockstep_proto._tensors import TEXT, Array, Tensors, spilled

# The first set is timed. The second has padded masks. The third has floats in [0, 1), like scaled pixels.
# The fourth has floats of a wider range. Sets of other sizes have padded masks. The last has large floats.
_TIMED, _PADDED, _POSITIVE, _WIDE, _RESIZED, _LARGE = range(6)
# --thorough draws each of the first three sets this many times more.
_FURTHER_DRAWS = 2
# This gives the standard deviation of an input.
_Spread = Callable[[Graph, ModelInput], float]

# An index is followed through these operators, to the table that it looks up.
_MOVES = (MOVES | {"Clip"}) - {"DepthToSpace", "Dropout", "ReverseSequence", "SpaceToDepth"}
_LOOKUPS = ("Gather", "GatherElements", "Scatter", "ScatterElements")
# These inputs set an operator up, so a random value is no valid value for them.
_SETTINGS = {
    "ConstantOfShape": (0,), "CumSum": (1,), "Expand": (1,), "Pad": (1, 3), "Range": (0, 1, 2), "Reshape": (1,),
    "Resize": (2, 3), "Slice": (1, 2, 3, 4), "Split": (1,), "Squeeze": (1,), "Tile": (1,), "TopK": (1,),
    "Unsqueeze": (1,),
}  # fmt: skip


def _uses(graph: Graph, name: str) -> Iterator[tuple[onnx.NodeProto, int, int, int]]:
    """Yields each node that an input's values reach, at which position, and the least and most added on the way."""
    pending, seen = [(name, 0, 0)], {name}
    while pending:
        tensor, least, most = pending.pop()
        for node in graph.readers[tensor]:
            position = list(node.input).index(tensor)
            yield node, position, least, most
            offset = graph.constant(node.input[1 - position]) if node.op_type in ("Add", "Sub") else None
            is_subtracted = (node.op_type, position) == ("Sub", 1)
            is_moved = (node.op_type in _MOVES and position == 0) or node.op_type == "Concat"
            if offset is not None and offset.size and offset.dtype.kind in "iu" and not is_subtracted:
                offset = offset.astype(np.int64) * (-1 if node.op_type == "Sub" else 1)
                onward = (least + int(offset.min()), most + int(offset.max()))
            elif is_moved or (node.op_type == "Where" and position):
                onward = (least, most)
            else:
                continue
            pending.extend((output, *onward) for output in node.output if output not in seen)
            seen.update(node.output)


def _table_size(graph: Graph, node: onnx.NodeProto, position: int, shapes: Shapes) -> int | None:
    """Returns how many entries an index may choose from, or 1 where that is unknown, since only 0 is safe then."""
    if (node.op_type, position) == ("OneHot", 0):
        depth = graph.constant(node.input[1])
        return 1 if depth is None else int(depth.item())
    if node.op_type not in (*_LOOKUPS, "GatherND", "ScatterND") or position != 1:
        return None
    dims: Sequence[int | str] = shapes.by_input.get(node.input[0]) or graph.dimensions(node.input[0])
    sizes = [dim if isinstance(dim, int) else shapes.dims.get(dim, 1) for dim in dims]
    if node.op_type in _LOOKUPS:
        axis = attribute(node, "axis", 0)
        return sizes[axis] if -len(sizes) <= axis < len(sizes) else 1
    depth = graph.dimensions(node.input[1])[-1:]
    indexed_axes = depth[0] if depth and isinstance(depth[0], int) else None
    return min(sizes[attribute(node, "batch_dims", 0) :][:indexed_axes], default=1)


def _index_range(graph: Graph, spec: ModelInput, shapes: Shapes) -> tuple[int, int] | None:
    """Returns the half-open range of values that stay inside every table that the input looks up."""
    bounds = []
    for node, position, least, most in _uses(graph, spec.name):
        if position in _SETTINGS.get(node.op_type, ()):
            raise UsageError(f"input {spec.name!r} sets up a {node.op_type}, so it cannot be random: pass --inputs")
        if size := _table_size(graph, node, position, shapes):
            bounds.append((max(-least, 0), size - most))
    if not bounds:
        return None
    low, high = max(bound[0] for bound in bounds), min(bound[1] for bound in bounds)
    return low, max(high, low + 1)


def _is_mask(spec: ModelInput, shape: Sequence[int], indices: tuple[int, int] | None) -> bool:
    return "mask" in spec.name.lower() and bool(shape) and (indices is None or indices[1] >= 2)


def _mask(shape: Sequence[int], dtype: str, kind: int) -> Array:
    mask = np.ones(shape, dtype)
    if kind in (_PADDED, _RESIZED) and shape[-1] > 1:
        mask[..., -max(shape[-1] // 4, 1) :] = 0
    return mask


def _known_words(graph: Graph) -> list[str]:
    """Returns the strings that a model's encoders and vectorizers know, and one that they do not."""
    lists = (one.strings for node in graph.proto.node for one in node.attribute)
    return [*dict.fromkeys(word.decode(errors="replace") for words in lists for word in words), "unknown"]


def _generate(graph: Graph, spec: ModelInput, shapes: Shapes, kind: int, random: np.random.Generator) -> Array:
    shape, dtype = shapes.by_input[spec.name], np.dtype(spec.dtype)
    if spec.dtype == TEXT:
        words = np.array(_known_words(graph), TEXT)
        return np.asarray(words[random.integers(len(words), size=shape)], TEXT)
    indices = _index_range(graph, spec, shapes)
    if _is_mask(spec, shape, indices):
        return _mask(shape, spec.dtype, kind)
    values: Array | float
    if dtype.kind == "b":
        values = random.integers(0, 2, shape)
    elif indices:
        high = indices[1] if dtype.kind == "f" else min(indices[1], np.iinfo(dtype).max + 1)
        values = random.integers(indices[0], high, shape)
    elif dtype.kind == "f":
        draw = random.random if kind == _POSITIVE else random.standard_normal
        values = draw(shape, dtype=np.float64 if dtype == np.float64 else np.float32)
    elif dtype.itemsize == 1:
        values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
    else:  # The values are small, and never a zero to divide by.
        values = random.integers(1, 10, shape)
    return np.asarray(values).astype(dtype, copy=False)


def draw(distribution: Distribution, random: np.random.RandomState, shape: Sequence[int]) -> Array:
    try:
        method = getattr(random, distribution.method)
        return np.asarray(method(*distribution.arguments, **distribution.keywords, size=tuple(shape)))
    except (TypeError, ValueError, OverflowError, MemoryError) as error:
        raise UsageError(f"--rng {distribution.text}: {error}") from error


def _drawn(spec: ModelInput, shape: Sequence[int], distribution: Distribution, random: np.random.RandomState) -> Array:
    values = draw(distribution, random, shape)
    with np.errstate(all="ignore"):
        cast = values.astype(spec.dtype)
    if not (np.isfinite(cast).all() if cast.dtype.kind == "f" else np.array_equal(cast, values)):
        raise UsageError(f"--rng {distribution.text}: its values do not fit the model's {spec.dtype}")
    return cast


def _one_uniform_set(model: Model, shapes: Shapes, case: CaseSpec) -> Mapping[str, Array]:
    """Draws all inputs in turn from one generator, so integers come out as zeros."""
    random, inputs = np.random.RandomState(case.inputs.seed), {}
    for spec in model.inputs:
        shape, given = shapes.by_input[spec.name], case.inputs.distributions.get(spec.name)
        values = _drawn(spec, shape, given, random) if given else np.asarray(random.uniform(size=shape))
        inputs[spec.name] = values.astype(spec.dtype, copy=False)
    return inputs


class InputGenerator:
    """Makes a model's input sets. Each array has a seed of its own, so that no set depends on another."""

    def __init__(self, model: Model, case: CaseSpec) -> None:
        self._model, self._case, self._graph = model, case, model.graph.inlined
        self._domain = functools.cache(functools.partial(input_domain, model, self._graph))
        # These are the inputs that had values moved into their domain, in the three usual sets.
        self.fitted_inputs: set[str] = set()

    def usual_sets(self, shapes: Shapes) -> list[Tensors]:
        if self._case.inputs.draws_one_uniform_set:
            return [_one_uniform_set(self._model, shapes, self._case)]
        kinds = (_TIMED, _PADDED, _POSITIVE) if self._model.inputs else (_TIMED,)
        return [self._set(shapes, kind) for kind in kinds]

    def wide_set(self, shapes: Shapes) -> Tensors | None:
        """Returns None if no input is free to take wider values."""
        return self._spread_set(shapes, _WIDE, wide_spread)

    def large_set(self, shapes: Shapes, *, has_half: bool) -> Tensors | None:
        """Returns values that overflow a naive exponential, or None if no input is free to take them."""
        return self._spread_set(shapes, _LARGE, functools.partial(large_spread, has_half=has_half))

    def further_sets(self, shapes: Shapes) -> Iterator[Tensors]:
        for draw_number, kind in itertools.product(range(1, _FURTHER_DRAWS + 1), (_TIMED, _PADDED, _POSITIVE)):
            yield self._set(shapes, kind, draw_number=draw_number)

    def _spread_set(self, shapes: Shapes, kind: int, spread: _Spread) -> Tensors | None:
        has_floats = any(np.dtype(x.dtype).kind == "f" and self._is_free(x, shapes) for x in self._model.inputs)
        return self._set(shapes, kind, spread) if has_floats and not self._case.inputs.draws_one_uniform_set else None

    def timed_set(self, shapes: Shapes, inputs: Sequence[ModelInput]) -> Tensors:
        """Returns values for some of the inputs, where the user's data gives the others."""
        return {x.name: spilled(self._values(x, shapes, _TIMED, [index], None)) for index, x in enumerate(inputs)}

    def request(self, shapes: Shapes, number: int) -> Tensors:
        """Returns one of the sets of a mix, which are drawn like the first set."""
        return self._set(shapes, _TIMED, draw_number=_FURTHER_DRAWS + 1 + number)

    def resized_set(self, shapes: Shapes) -> Tensors:
        return self._set(shapes, _RESIZED)

    def _is_free(self, spec: ModelInput, shapes: Shapes) -> bool:
        """Says whether an input holds plain numbers, and is no mask, no index and not drawn by --rng."""
        if spec.name in self._case.inputs.distributions or spec.dtype in ("bool", TEXT):
            return False
        indices = _index_range(self._model.graph, spec, shapes)
        return indices is None and not _is_mask(spec, shapes.by_input[spec.name], indices)

    def _one_value(self, spec: ModelInput, shapes: Shapes) -> int | None:
        """Returns the value of an integer input that describes the others, and so cannot be random."""
        if spec.name in self._case.inputs.fills:
            return self._case.inputs.fills[spec.name]
        if np.dtype(spec.dtype).kind not in "iu" or spec.dtype.endswith("int8"):
            return None
        return length_of_other(self._model, spec, shapes) or switch_value(self._model, spec, shapes)

    def unexplained_integers(self, shapes: Shapes) -> list[str]:
        """Names the integer inputs for which the graph gives no clue, and that are filled with small numbers."""
        wide = (spec for spec in self._model.inputs if spec.dtype in ("int32", "int64"))
        return [spec.name for spec in wide if self._one_value(spec, shapes) is None and self._is_free(spec, shapes)]

    def free_settings(self, shapes: Shapes) -> list[str]:
        """Names the inputs that are one float beside larger ones, such as a threshold or the ends of a range."""
        single = [spec for spec in self._model.inputs if math.prod(shapes.by_input[spec.name]) == 1]
        floats = (spec for spec in single if spec.dtype[0] == "f" and len(single) < len(self._model.inputs))
        return [spec.name for spec in floats if self._is_free(spec, shapes)]

    def _set(self, shapes: Shapes, kind: int, spread: _Spread | None = None, draw_number: int = 0) -> Tensors:
        arrays = {}
        for index, spec in enumerate(self._model.inputs):
            key = [index, draw_number] if draw_number else [index]
            arrays[spec.name] = spilled(self._values(spec, shapes, kind, key, spread))
        return arrays

    def _values(self, spec: ModelInput, shapes: Shapes, kind: int, key: list[int], spread: _Spread | None) -> Array:
        """Returns one array. `key` tells its seed from those of the other arrays of this kind."""
        seed = [self._case.inputs.seed, kind, *key]
        if given := self._case.inputs.distributions.get(spec.name):
            return _drawn(spec, shapes.by_input[spec.name], given, np.random.RandomState(np.random.PCG64(seed)))
        if (value := self._one_value(spec, shapes)) is not None:
            return np.full(shapes.by_input[spec.name], value, spec.dtype)
        random = np.random.default_rng(seed)
        values = _generate(self._model.graph, spec, shapes, kind, random)
        if not self._is_free(spec, shapes):
            return values
        if spread and values.dtype.kind == "f":
            values *= spread(self._graph, spec)
        valid = fitted(values, self._domain(spec), random)
        if valid is not values and kind < _WIDE:
            self.fitted_inputs.add(spec.name)
        return valid


def generate_inputs(model: Model, shapes: Shapes, case: CaseSpec) -> list[Tensors]:
    """Returns the usual sets. The wide set is not among them, so they are fit to calibrate on."""
    return InputGenerator(model, case).usual_sets(shapes)
