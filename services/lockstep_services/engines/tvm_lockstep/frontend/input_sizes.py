"""Gives a symbol to each axis in which a job's requests differ."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from lockstep_common.padding import Shapes, free_axes
from lockstep_services.engines.tvm_lockstep.compat import MOST_ELEMENTS
from lockstep_services.engines.tvm_lockstep.frontend.assumptions import Assumptions
from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, Size, Symbol
from lockstep_services.engines.tvm_lockstep.graph.views import Shape
from lockstep_services.engines.tvm_lockstep.symbols import declare


@dataclass(frozen=True)
class InputSizes:
    shapes: dict[str, Shape]
    assumptions: Assumptions


def dimension_names(model: onnx.ModelProto) -> dict[str, list[str]]:
    return {one.name: [dim.dim_param for dim in one.type.tensor_type.shape.dim] for one in model.graph.input}


def _typical(requests: Sequence[Shapes]) -> Shapes:
    """Returns the request at which half of all elements lie in smaller ones, since large requests take the time."""
    by_size = sorted(requests, key=lambda shapes: sum(map(math.prod, shapes.values())))
    totals = [*itertools.accumulate(sum(map(math.prod, shapes.values())) for shapes in by_size)]
    return next(shapes for shapes, total in zip(by_size, totals, strict=True) if 2 * total >= totals[-1])


def has_equal_dimensions(requests: Sequence[Shapes], names: Mapping[str, Sequence[str]]) -> bool:
    """Tells whether two dimensions of different names are equal in all requests."""
    places = ((name, axis) for name, axes in free_axes(requests).items() for axis in axes)
    found = {(tuple(one[name][axis] for one in requests), *names[name][axis : axis + 1]) for name, axis in places}
    return len(found) > len({values for values, *_ in found})


def input_sizes(requests: Sequence[Shapes], names: Mapping[str, Sequence[str]]) -> InputSizes:
    """Axes share a symbol if they are equal in all requests, unless the model gives them different `names`."""
    typical, shapes = _typical(requests), {name: list[Extent](shape) for name, shape in requests[0].items()}
    symbols: dict[tuple[str, tuple[int, ...]], Symbol] = {}
    for name, axes in free_axes(requests).items():
        for axis in axes:
            values, given = tuple(one[name][axis] for one in requests), "".join(names.get(name, ())[axis : axis + 1])
            key = next((key for key in symbols if key[1] == values and not (given and key[0])), (given, values))
            if key not in symbols:
                text = re.sub(r"\W", "_", given, flags=re.ASCII)
                is_usable = text.isidentifier() and text not in (one.name for one in symbols.values())
                symbols[key] = declare(text if is_usable else f"size{len(symbols)}_{axis}", typical[name][axis])
            shapes[name][axis] = Size.of(symbols[key])
    assumptions = Assumptions([{one: key[1][n] for key, one in symbols.items()} for n in range(len(requests))])
    for shape in shapes.values():
        assumptions.require(math.prod(shape), MOST_ELEMENTS)
    return InputSizes({name: tuple(shape) for name, shape in shapes.items()}, assumptions)
