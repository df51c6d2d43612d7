"""Fixes a model's input shapes, from what the user gave and otherwise by default."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lockstep._base.errors import UsageError, choices
from lockstep._base.limits import check_tensor
from lockstep._base.text import shape_text
from lockstep._config.specs import ShapeRequest
from lockstep._onnx.graph import attribute, dtype_name
from lockstep._onnx.model import Model, ModelInput
from lockstep_proto._tensors import DTYPES, TEXT

_SEQUENCE_LENGTH = 128
_IMAGE_SIDE = 224
_ONE_SECOND_OF_AUDIO = 16000


@dataclass(frozen=True)
class Shapes:
    by_input: dict[str, tuple[int, ...]]
    dims: dict[str, int]
    # The user left these sizes open.
    assumed: Mapping[str, int]
    # These sizes are mere defaults, which the model may not accept. An unnamed one goes by `INPUT[AXIS]`.
    guessed: Mapping[str, int] = field(default_factory=dict, compare=False)


def expected_text(spec: ModelInput) -> str:
    kind = "string" if spec.dtype == TEXT else spec.dtype
    return f"{kind} {shape_text(tuple(dim if dim != '' else '?' for dim in spec.dims or ()))}"


def is_symbol(dim: int | str) -> bool:
    # Some exporters write one placeholder for every unknown size, which does not make them equal.
    return isinstance(dim, str) and dim not in ("", "?", "None", "-1")


def axis_name(spec: ModelInput, axis: int) -> str:
    """Returns an axis's symbol, or `INPUT[AXIS]` if it has none."""
    assert spec.dims is not None
    return str(spec.dims[axis]) if is_symbol(spec.dims[axis]) else f"{spec.name}[{axis}]"


def is_batch(spec: ModelInput, axis: int) -> bool:
    assert spec.dims is not None
    names = [str(dim).lower() for dim in spec.dims]
    if any("batch" in name for name in names):
        return "batch" in names[axis]
    # A list of strings is a batch of texts, and a list of numbers one sample.
    return axis == 0 and (len(names) > 1 or spec.dtype == TEXT) and not re.search("seq|len|time|token", names[0])


def size_from_weights(model: Model, spec: ModelInput, axis: int) -> int | None:
    """Returns the size that the first layer's weights determine, if they do."""
    assert spec.dims is not None
    for node in model.graph.readers[spec.name]:
        weights = model.graph.dimensions(node.input[1]) if node.op_type in ("Conv", "MatMul") else []
        if node.input[0] == spec.name and len(weights) > 1:
            if node.op_type == "Conv" and axis == 1 and isinstance(weights[1], int):
                return int(weights[1] * attribute(node, "group", 1))
            if node.op_type == "MatMul" and axis == len(spec.dims) - 1 and isinstance(weights[-2], int):
                return weights[-2]
    return None


def _default_size(spec: ModelInput, axis: int) -> int:
    assert spec.dims is not None
    name = str(spec.dims[axis]).lower()
    if spec.name == "input_values":
        return _ONE_SECOND_OF_AUDIO
    if len(spec.dims) == 4 and not re.search("seq|len|token", name):
        is_channels = "channel" in name or name == "c" or (axis == 1 and spec.dims[3] not in (1, 3) and name[:1] != "h")
        return 3 if is_channels else _IMAGE_SIDE
    return _SEQUENCE_LENGTH


def _bind(spec: ModelInput, shape: Sequence[int], dims: dict[str, int], source: str) -> None:
    if spec.dims is None:
        return
    has_rank = len(shape) == len(spec.dims)
    if not has_rank or any(isinstance(d, int) and d != s for d, s in zip(spec.dims, shape, strict=True)):
        raise UsageError(f"{source}: {spec.name!r} is {shape_text(shape)}, but the model takes {expected_text(spec)}")
    for dim, size in zip(spec.dims, shape, strict=True):
        if is_symbol(dim) and dims.setdefault(str(dim), size) != size:
            raise UsageError(f"{source}: {spec.name!r} makes {dim} {size}, but it is {dims[str(dim)]} elsewhere")


def _check_names(model: Model, request: ShapeRequest) -> None:
    names = [spec.name for spec in model.inputs]
    symbols = list(dict.fromkeys(str(dim) for spec in model.inputs for dim in spec.dims or () if is_symbol(dim)))
    for name in request.shapes:
        if name not in names:
            raise UsageError(f"--shape: the model has no input {name!r}: {choices(name, names)}")
    for name in request.dims:
        if name not in symbols:
            raise UsageError(f"--dim: the model has no symbolic dimension {name!r}: {choices(name, symbols)}")


def _check_batch_size(model: Model, by_input: Mapping[str, Sequence[int]], batch_size: int) -> None:
    batches = [(s, axis) for s in model.inputs for axis in range(len(s.dims or ())) if is_batch(s, axis)]
    free = [(spec, axis) for spec, axis in batches if spec.dims and isinstance(spec.dims[axis], str)]
    for spec, axis in free or batches[:1]:
        if (size := by_input[spec.name][axis]) != batch_size:
            raise UsageError(f"--batch-size {batch_size}: the batch of {spec.name!r} is fixed at {size}")
    if not batches:
        raise UsageError("--batch-size: no input of the model has a batch dimension; use --dim or --shape")


def _check_outputs(model: Model, dims: Mapping[str, int]) -> None:
    """Refuses an output whose declared size is over the limit, before an engine allocates it."""
    for value in (value for value in model.graph.proto.output if value.name in model.outputs):
        tensor = value.type.tensor_type
        shape = [dim.dim_value or dims.get(dim.dim_param, 0) for dim in tensor.shape.dim]
        if min(shape, default=0) > 0 and (dtype := dtype_name(tensor.elem_type)) in DTYPES:
            check_tensor(f"output {value.name!r}", shape, np.dtype(dtype).itemsize)


def is_open(spec: ModelInput, axis: int, request: ShapeRequest) -> bool:
    """Says whether neither the model nor the user has fixed the size of an axis."""
    dim = spec.dims[axis] if spec.dims else 0
    return isinstance(dim, str) and not dim.isdecimal() and dim not in request.dims and spec.name not in request.shapes


def resolve_shapes(model: Model, request: ShapeRequest, source: str = "--shape") -> Shapes:
    _check_names(model, request)
    dims, assumed, guessed = request.sizes, {}, {}
    for spec in model.inputs:
        if spec.name in request.shapes:
            _bind(spec, request.shapes[spec.name], dims, source)
        elif spec.dims is None:
            raise UsageError(f"the model does not give the rank of {spec.name!r}: pass --shape {spec.name}=1x...")

    def size_of(spec: ModelInput, axis: int, dim: int | str) -> int:
        if isinstance(dim, int):
            return dim
        if dim in dims:
            return dims[dim]
        if "+" in dim:  # An example is `past_sequence_length + 1`.
            terms = [term.strip() for term in dim.split("+")]
            dims[dim] = sum(size_of(spec, axis, int(term) if term.isdecimal() else term) for term in terms)
            return dims[dim]
        # This may be one term of a sum, and so need not be the name of the whole axis.
        name = dim if is_symbol(dim) else f"{spec.name}[{axis}]"
        if dim.isdecimal():  # Some exporters write a fixed size as a name.
            size = int(dim)
        elif is_batch(spec, axis) and request.batch_size:
            size = request.batch_size
        elif known := 1 if is_batch(spec, axis) else size_from_weights(model, spec, axis):
            size = assumed[name] = known
        else:
            size = assumed[name] = guessed[name] = request.guesses.get(name) or _default_size(spec, axis)
        if is_symbol(dim):
            dims[dim] = size
        return size

    by_input = {}
    for spec in model.inputs:
        given = request.shapes.get(spec.name)
        shape = [size_of(spec, *pair) for pair in enumerate(spec.dims or ())] if given is None else given
        check_tensor(f"input {spec.name!r}", shape, np.dtype(spec.dtype).itemsize)
        by_input[spec.name] = tuple(shape)
    if request.batch_size:
        _check_batch_size(model, by_input, request.batch_size)
    _check_outputs(model, dims)
    return Shapes(by_input, dims, assumed, guessed)
