"""Saves a model that is in memory as a file, which is what the services take."""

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
    return torch.as_tensor(value) if hasattr(value, "__array__") else value


def saved_model(model: Any, folder: Path, example: Any, inputs: Any) -> str:
    """Returns the model's name or path. Without an `example`, a module is exported on the first of `inputs`."""
    # Whoever has a module has imported PyTorch, and Lockstep itself never does.
    torch: Any = sys.modules.get("torch")
    is_script = torch and isinstance(model, torch.jit.ScriptModule)
    is_module = torch and isinstance(model, torch.nn.Module) and not is_script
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
        first = inputs[0] if isinstance(inputs, list | tuple) and inputs else inputs
        is_tensors = isinstance(first, Mapping) or hasattr(first, "__array__")
        program = _exported(torch, model, first if example is None and is_tensors else example)
    elif torch and isinstance(model, torch.export.ExportedProgram):
        program = model
    else:
        raise UsageError(f"the model is a {type(model).__name__}, but must be {_KINDS}")
    torch.export.save(program, path := folder / _file_name(type(model).__name__ if is_module else "", ".pt2"))
    return str(path)
