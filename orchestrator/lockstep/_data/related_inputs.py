"""Finds the values of integer inputs that describe the other inputs, such as lengths and sampling rates."""

import math
import re

from lockstep._onnx.model import Model, ModelInput
from lockstep._onnx.shapes import Shapes, is_batch

_LENGTH = re.compile(r"(?:^|[\W_])(?:len|lens|length|lengths|seqlen|seqlens)(?:$|[\W_])", re.IGNORECASE)


def _behind_casts(model: Model, name: str) -> list[str]:
    readers = (node for node in model.graph.readers[name] if node.op_type in ("Cast", "Identity"))
    return [name, *(later for node in readers for later in _behind_casts(model, node.output[0]))]


def _time_size(spec: ModelInput, shapes: Shapes) -> int:
    """Returns the size of the axis that is left open. If none or several are, the least is safe."""
    sizes, dims = shapes.by_input[spec.name], spec.dims or ()
    axes = [axis for axis in range(len(dims)) if not is_batch(spec, axis)] or [*range(len(sizes))]
    open_axes = [axis for axis in axes if dims and isinstance(dims[axis], str)]
    return min((sizes[axis] for axis in open_axes or axes if sizes[axis] > 1), default=1)


def length_of_other(model: Model, spec: ModelInput, shapes: Shapes) -> int | None:
    """Returns the whole length of the sequences whose lengths the input gives, if it does."""
    for name in _behind_casts(model, spec.name):
        for node in model.graph.readers[name]:
            if node.op_type in ("LSTM", "GRU", "RNN") and name in node.input[4:5]:
                steps = model.graph.fixed(shapes.by_input).dimensions(node.input[0])[:1]
                if steps and isinstance(steps[0], int) and not _LENGTH.search(spec.name):
                    return steps[0]
    if not _LENGTH.search(spec.name) or math.prod(shapes.by_input[spec.name][1:]) > 1:
        return None
    others = [one for one in model.inputs if len(shapes.by_input[one.name]) > 1 and not _LENGTH.search(one.name)]
    stem = _LENGTH.sub("", spec.name).lower()
    others.sort(key=lambda one: not (stem and one.name.lower().startswith(stem)))
    return _time_size(others[0], shapes) if others else None


def switch_value(model: Model, spec: ModelInput, shapes: Shapes) -> int | None:
    """Returns the constant that a single integer is compared with to choose a branch, if it is."""
    if math.prod(shapes.by_input[spec.name]) == 1:
        for node in (node for name in _behind_casts(model, spec.name) for node in model.graph.readers[name]):
            conditions = _behind_casts(model, node.output[0]) if node.op_type == "Equal" else []
            if any(reader.op_type == "If" for name in conditions for reader in model.graph.readers[name]):
                constants = (model.graph.constant(name) for name in node.input)
                return next((int(one.item()) for one in constants if one is not None and one.size == 1), None)
    return None
