"""Implements the `describe` transform for PyTorch's own formats, which also exports the model to ONNX."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lockstep_services.engine_api.adapter import TransformJob, Unsupported, last_line, refusing
from lockstep_services.engine_api.signature import Hints, Input, write_signature
from lockstep_services.engines.pytorch.native import Model, named_outputs
from lockstep_services.engines.pytorch.onnx_export import export_for_any_batch, export_onnx
from lockstep_services.engines.pytorch.state import kept_state

_IMAGE_SIZE = [224, 224]
_SEQUENCE_LENGTH = 128
_MAX_DTYPES_TRIED = 16


def _describe_tensor(name: str, tensor: Any) -> Input:
    dims = [size if isinstance(size, int) else str(size) for size in tensor.shape]
    example = [size if isinstance(size, int) else size.node.hint or 2 for size in tensor.shape]
    return Input(name, str(tensor.dtype).removeprefix("torch."), dims, example)


def _program_inputs(model: Model) -> list[Input]:
    placeholders = {node.name: node for node in model.program.graph.nodes if node.op == "placeholder"}
    return [
        _describe_tensor(one.name, placeholders[one.name].meta["val"])
        for one in model.arguments
        if not hasattr(one, "value")
    ]


def _traced_inputs(path: Path) -> list[Any]:
    # This fails with an older PyTorch, or for a model that was scripted.
    with contextlib.suppress(TypeError, RuntimeError, AttributeError):
        kinds = [one.type() for one in torch.jit.load(path, "cpu", _restore_shapes=True).graph.inputs()][1:]
        if all(kind.sizes() is not None for kind in kinds):
            return [torch.empty(kind.sizes(), dtype=kind.dtype(), device="meta") for kind in kinds]
    return []


def _examples(example: Any, names: list[str]) -> list[Input]:
    if isinstance(example, Mapping):
        return [_describe_tensor(name, tensor) for name, tensor in example.items()]
    tensors = [example] if isinstance(example, torch.Tensor) else example or []
    titles = itertools.chain(names, (f"input_{index}" for index in itertools.count(len(names))))
    return [_describe_tensor(name, tensor) for name, tensor in zip(titles, tensors, strict=False)]


def _guess_input(model: Model, name: str, hints: Hints) -> Input | None:
    """Guesses the input's shape from the first layer that has weights."""
    for layer in model.inner.modules():
        kind, weight = getattr(layer, "original_name", type(layer).__name__), getattr(layer, "weight", None)
        if isinstance(weight, torch.Tensor):
            width = weight.shape[1] * getattr(layer, "groups", 1) if weight.ndim > 1 else 0
            sizes = {
                "Conv2d": [width, *(hints.image_size or _IMAGE_SIZE)],
                "Linear": [width],
                "Embedding": [_SEQUENCE_LENGTH],
            }
            shape = [hints.batch_size or 1, *sizes.get(kind, [])]
            return Input(name, "", [*shape], shape) if kind in sizes else None
    return None


def _inputs(model: Model, hints: Hints, notes: list[str]) -> list[Input]:
    names, needed = model.parameter_names()
    known, given = _examples(model.example, names), hints.inputs
    if known and all(hint.name in {"", *(one.name for one in known)} for hint in given):
        return [hints.applied_to(one, is_alone=len(known) == 1) for one in known]
    if given and len(given) >= needed:
        if all(hint.name in names for hint in given):
            return sorted(given, key=lambda hint: names.index(hint.name))
        if any(hint.name in names for hint in given):
            raise Unsupported(f"it takes {', '.join(names)}, not {', '.join(hint.name for hint in given)}")
        # Names of the user's own are taken in their order.
        return [replace(hint, name=hint.name or next(iter(names), "input")) for hint in given]
    if not given and needed <= 1 and (guess := _guess_input(model, next(iter(names), "input"), hints)):
        notes.append(
            f"assumed {guess.name} is {'x'.join(map(str, guess.dims))}, by the first layer; --shape changes that"
        )
        return [guess]
    flags = " ".join(f"--shape {name}=1x..." for name in names[:needed] or ["input"])
    raise Unsupported(f"it does not say what shapes it takes: pass --inputs, or {flags}")


def _under_own_names(hints: Hints, parameters: list[str]) -> Hints:
    """Gives each hint that names no parameter to the next one that has none."""
    given = [hint.name for hint in hints.inputs]
    free = itertools.chain(
        (name for name in parameters if name not in given), (f"input_{x}" for x in itertools.count())
    )
    return replace(hints, inputs=[x if x.name in parameters else replace(x, name=next(free)) for x in hints.inputs])


def _with_dtypes(inputs: list[Input]) -> Iterator[list[Input]]:
    """Yields the inputs with each plausible combination of dtypes.

    NumPy's default for floats is seldom the model's, and a shape alone may be that of indices.
    """
    others = {"": ["float32", "int64"], "float64": ["float32", "float64"], "uint8": ["uint8", "float32"]}
    for dtypes in itertools.product(
        *(others.get(one.dtype) or dict.fromkeys([one.dtype, "float32"]) for one in inputs)
    ):
        yield [replace(one, dtype=dtype) for one, dtype in zip(inputs, dtypes, strict=True)]


def _tensors(inputs: list[Input]) -> tuple[Any, ...]:
    return tuple(torch.zeros(one.example, dtype=getattr(torch, one.dtype)) for one in inputs)


def _first_that_runs(model: Model, inputs: list[Input]) -> tuple[list[Input], list[str]]:
    """Returns the inputs with the first dtypes that the model accepts, and the names of its outputs."""
    causes = []
    for attempt in [inputs] if model.program else itertools.islice(_with_dtypes(inputs), _MAX_DTYPES_TRIED):
        try:
            return attempt, [*named_outputs(model(*_tensors(attempt)))]
        except Exception as error:
            causes.append(str(error).strip().rpartition("\n")[2])
    shapes = ", ".join(f"{one.name} {'x'.join(map(str, one.example))}" for one in inputs)
    raise Unsupported(f"it fails on {shapes}; --shape or --inputs gives others: {causes[0]}")


def _export(job: TransformJob, model: Model, inputs: list[Input], outputs: list[str]) -> str:
    """Saves the model as ONNX, or says why it cannot."""
    job.progress("exporting to ONNX")
    export = export_for_any_batch if job.options.get("any_batch") and not model.program else export_onnx
    try:
        export(model, _tensors(inputs), {one.name: one.dims for one in inputs}, outputs, job.folder / "model.onnx")
    except Exception as error:
        (job.folder / "model.onnx").unlink(missing_ok=True)
        return f"PyTorch cannot export it to ONNX: {last_line(error.__cause__ or error)}"
    return ""


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    torch.set_grad_enabled(False)
    job.progress("loading the model")
    with refusing("PyTorch cannot load it"):
        model = Model(job.source, job.format, job.settings)
    if job.format == "torchscript":
        model.example = _traced_inputs(job.source)
    notes: list[str] = []
    hints = Hints.of(job, model.parameter_names()[0])
    if job.options.get("stands_in") and not model.program:
        hints = _under_own_names(hints, model.parameter_names()[0])
    inputs = _program_inputs(model) if model.program else _inputs(model, hints, notes)
    names = [one.name for one in inputs]
    if not model.program and names != (parameters := model.parameter_names()[0])[: len(names)]:
        model.keywords = names if set(names) <= set(parameters) else []
    inputs, outputs = _first_that_runs(model, inputs)
    if not outputs:
        raise Unsupported("it returns no tensor")
    # An output cannot share an input's name, because ONNX has one name for each tensor.
    outputs = [f"{name}_out" if name in names else name for name in outputs]
    settings = {"inputs": json.dumps(names), "outputs": json.dumps(outputs), "keywords": json.dumps(model.keywords)}
    if job.format == "factory" and not job.settings.get("weights"):
        # Two releases of PyTorch need not draw the same random numbers.
        settings["weights"] = "lockstep-weights.pt"
        torch.save(model.inner.state_dict(), job.folder / settings["weights"])
    refusal = ""
    if job.format != "aoti" and not job.options.get("stands_in"):
        refusal = _export(job, model, inputs, outputs)
    if state := kept_state(model, _tensors(inputs)):
        settings["state"] = state
        notes.append(f"the module keeps state between calls ({state}), which an ONNX export does not")
    return write_signature(job, inputs, outputs, notes, settings, refusal)
