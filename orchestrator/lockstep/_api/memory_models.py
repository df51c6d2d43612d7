"""Saves a model that is in memory as a file, which is what the services take."""

import inspect
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from lockstep._base.errors import UsageError

_KINDS = "a path or a name, an onnx.ModelProto, a torch.nn.Module or a torch.export.ExportedProgram"


def _file_name(title: str, suffix: str) -> str:
    """The file gives the case its name."""
    return (re.sub(r"[^\w-]+", "_", title)[:60].strip("_") or "model") + suffix


def _saved_onnx(model: onnx.ModelProto, folder: Path) -> Path:
    for tensor in model.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise UsageError(f"the weights {tensor.name!r} are in a file of their own: pass the model's path")
    path = folder / _file_name(model.graph.name, ".onnx")
    # Listing the fields of each weight costs less than sizing the message, which fails beyond 2 GB.
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) < onnx.checker.MAXIMUM_PROTOBUF // 2:
        onnx.save(model, path)
    else:
        # Saving with external data takes the weights out of the model that it is given.
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        onnx.save(copy, path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def _exported(torch: Any, module: Any, example: Any) -> Any:
    """Exports the module as it is deployed, and leaves it in the mode that it was in."""
    if example is None:
        raise UsageError("a torch.nn.Module needs example_inputs: a tensor, a tuple of them, or a dict by name")
    if any(tensor.device.type != "cpu" for tensor in (*module.parameters(), *module.buffers())):
        raise UsageError("move the module to the CPU: `device` says where the backends run it")
    if isinstance(example, Mapping):
        positional, named = (), {name: _as_tensor(torch, value) for name, value in example.items()}
    else:
        values = example if isinstance(example, tuple | list) else [example]
        positional, named = tuple(_as_tensor(torch, value) for value in values), {}
    modes = {part: part.training for part in module.modules()}
    try:
        return torch.export.export(module.eval(), positional, named)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"torch.export cannot export the module on these inputs: {cause}") from error
    finally:
        for part, is_training in modes.items():
            part.training = is_training


def _as_tensor(torch: Any, value: Any) -> Any:
    """Makes a copy, since torch.export takes a tensor that is given twice for one input."""
    if isinstance(value, Mapping):
        return {name: _as_tensor(torch, one) for name, one in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_as_tensor(torch, one) for one in value)
    return torch.as_tensor(value).detach().clone() if hasattr(value, "__array__") else value


def _is_module(model: Any) -> bool:
    # Whoever has a module has imported PyTorch, and Lockstep itself never does.
    torch: Any = sys.modules.get("torch")
    return bool(torch) and isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule)


def named_inputs(model: Any, inputs: Any) -> Any:
    """Reads a tuple as the arguments of one call of a module, as PyTorch does. A list holds several calls."""
    if not _is_module(model):
        return inputs
    if isinstance(inputs, list):
        return [named_inputs(model, one) for one in inputs]
    if not (isinstance(inputs, tuple) and all(hasattr(one, "__array__") for one in inputs)):
        return inputs
    parameters = inspect.signature(model.forward).parameters.values()
    names = [one.name for one in parameters if one.kind == one.POSITIONAL_OR_KEYWORD]
    if len(inputs) > len(names):
        raise UsageError(f"inputs is a tuple of {len(inputs)} arguments, but `forward` names {len(names)}")
    return dict(zip(names, inputs, strict=False))


def _first_batch(inputs: Any, batch_size: Any) -> Any:
    first = inputs[0] if isinstance(inputs, list) and inputs else inputs
    rows = slice(batch_size if isinstance(batch_size, int) else None)
    if isinstance(first, Mapping):
        return {name: one[rows] if getattr(one, "ndim", 0) else one for name, one in first.items()}
    return first[rows] if getattr(first, "ndim", 0) else None


def saved_model(model: Any, folder: Path, example: Any, inputs: Any, batch_size: Any) -> str:
    """Returns the model's name or path. Without an `example`, a module is exported on the first batch of `inputs`."""
    torch: Any = sys.modules.get("torch")
    is_script = torch and isinstance(model, torch.jit.ScriptModule)
    is_module = _is_module(model)
    if example is not None and not is_module:
        raise UsageError("example_inputs go with a torch.nn.Module: for other models, give `inputs` or `shapes`")
    if isinstance(model, str | os.PathLike):
        return str(os.fspath(model))
    if isinstance(model, onnx.ModelProto):
        return str(_saved_onnx(model, folder))
    if is_script:
        torch.jit.save(model, path := folder / _file_name(model.original_name, ".pt"))
        return str(path)
    if is_module:
        program = _exported(torch, model, _first_batch(inputs, batch_size) if example is None else example)
    elif torch and isinstance(model, torch.export.ExportedProgram):
        program = model
    else:
        raise UsageError(f"the model is a {type(model).__name__}, but must be {_KINDS}")
    torch.export.save(program, path := folder / _file_name(type(model).__name__ if is_module else "", ".pt2"))
    return str(path)
