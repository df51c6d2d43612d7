"""Loads PyTorch's own formats. This file goes into exports as it is, so it imports nothing of Lockstep's."""

import importlib.util
import inspect
import json
import os
import pickle
import random
import runpy
import sys
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present
from torch.utils import _pytree

# Training scripts keep the weights under these keys, beside the optimiser's state.
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")
# DataParallel and torch.compile put these before every name.
_PREFIXES = ("module.", "_orig_mod.")


def _read_weights(path: Path) -> Mapping[str, Any]:
    if path.suffix.lower() == ".safetensors":
        from safetensors.torch import load_file

        return dict(load_file(path))
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(f"{path.name} holds more than tensors: save the model's state_dict() instead") from None
    except (RuntimeError, EOFError, OSError):
        raise ValueError(f"{path.name} is no PyTorch checkpoint, or is truncated") from None
    if not isinstance(state, Mapping):
        raise ValueError(f"{path.name} holds no state_dict")
    weights: Mapping[str, Any] = next((state[x] for x in _CHECKPOINT_KEYS if isinstance(state.get(x), Mapping)), state)
    return weights


def _load_weights(module: Any, path: Path) -> None:
    saved = _read_weights(path)
    own = module.state_dict(keep_vars=True)
    state: Any = OrderedDict(saved)
    # This holds the version of each layer, which some layers read to convert or refuse their weights.
    versions = getattr(saved, "_metadata", None)
    state._metadata = OrderedDict(versions or {})
    for prefix in _PREFIXES:
        if not state.keys() & own.keys():
            consume_prefix_in_state_dict_if_present(state, prefix)
    # A file without versions is taken to have today's, unless it lacks something that a later one may have added.
    if not versions and {id(own[name]) for name in state.keys() & own.keys()} == {*map(id, own.values())}:
        state._metadata = own._metadata
    missing, unexpected = module.load_state_dict(state, strict=False)
    # A file keeps tied weights only once.
    loaded = {id(own[name]) for name in state.keys() & own.keys()}
    missing = [name for name in missing if id(own[name]) not in loaded]
    if missing or unexpected:
        fault = (
            f"lacks {', '.join(missing[:3])}" if missing else f"has {', '.join(unexpected[:3])}, which the model lacks"
        )
        raise ValueError(f"{path.name} {fault}")


def _build(path: Path, name: str) -> tuple[Any, Any]:
    """Calls a factory, and returns the module and any example inputs that came with it."""
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem if path.stem not in sys.modules else "factory", path)
    assert spec and spec.loader
    # Every process must build the same model.
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    source = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(source)
    if not callable(factory := getattr(source, name, None)):
        own = [key for key, value in vars(source).items() if getattr(value, "__module__", None) == spec.name]
        raise ValueError(f"{path.name} has no function {name!r}; it has: {', '.join(own) or 'none'}")
    built = factory if isinstance(factory, torch.nn.Module) else factory()
    module, example = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
    if not isinstance(module, torch.nn.Module):
        raise ValueError(f"{name}() must return a torch.nn.Module, not {type(module).__name__}")
    return module, example


def load_checkpoint(folder: Path) -> Any:
    """Loads a Hugging Face checkpoint in float32, and runs none of its own code."""
    import transformers

    local = {"trust_remote_code": False, "local_files_only": True}
    config = transformers.AutoConfig.from_pretrained(folder, **local)
    for part in (config, getattr(config, "decoder", config)):
        part.use_cache = False
    is_timm_classifier = config.model_type == "timm_wrapper" and config.num_labels
    name = "TimmWrapperForImageClassification" if is_timm_classifier else next(iter(config.architectures or []), "")

    def load(architecture: Any) -> tuple[Any, list[str], list[str]]:
        # Without a dtype, the weights would be rounded to the config's as they are loaded.
        model, loading = architecture.from_pretrained(
            folder, config=config, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **local
        )
        # Speech models use this vector only in training.
        missing = sorted(key for key in loading["missing_keys"] if not key.endswith("masked_spec_embed"))
        return model, missing, [*loading["unexpected_keys"]]

    model, missing, unused = load(getattr(transformers, name, transformers.AutoModel))
    notes = []
    # An embedding model's config often still names the head that it was pretrained with.
    if missing and name.endswith(("ForMaskedLM", "ForPreTraining")):
        model, lacking, unused = load(transformers.AutoModel)
        missing = missing if lacking or unused else []
        notes.append(
            f"its config names {name}, but the checkpoint lacks that head, so it runs as {type(model).__name__}"
        )
    if missing:
        raise ValueError(f"the checkpoint has no weights for {', '.join(missing[:3])}")
    if parts := sorted({key.rpartition(".")[0] or key for key in unused}):
        more = f" and {len(parts) - 3} more" if len(parts) > 3 else ""
        notes.append(f"{type(model).__name__} does not use the checkpoint's {', '.join(parts[:3])}{more}")
    model.loading_notes = notes
    return model.float().eval()


def load_recording(path: Path) -> Any:
    """Loads the calls that an export of an ONNX model holds, with their weights."""
    model = runpy.run_path(str(path))["Model"]()
    for name, weights in torch.load(path.with_name("weights.pt"), weights_only=True).items():
        model.register_buffer(name, weights)
    return model


class _Package(torch.nn.Module):
    """Calls what AOTInductor has compiled, with its tensors in a flat list."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        # The compiled code would otherwise read past the end of an input that has another shape.
        os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"
        self._loader = importlib.import_module("torch._inductor").aoti_load_package(str(path)).loader
        taken, self._given = map(_pytree.treespec_loads, self._loader.get_call_spec())
        self._count = taken.num_leaves

    def forward(self, *tensors: Any) -> Any:
        if len(tensors) != self._count:
            raise ValueError(f"it takes {self._count} inputs, not {len(tensors)}")
        return _pytree.tree_unflatten(self._loader.run([*tensors]), self._given)


class Flattened(torch.nn.Module):
    """Returns a function's tensors in a list, which any export can hold."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: Any) -> list[Any]:
        return [*named_tensors(self.function(*tensors)).values()]


class Model(torch.nn.Module):
    """Takes its input tensors by position, whatever the model inside does."""

    def __init__(self, path: Path, kind: str, settings: Mapping[str, str], device: str = "cpu") -> None:
        super().__init__()
        self.program: Any = None
        self.example: Any = None
        self._is_from_hub = kind == "huggingface"
        self.keywords: list[str] = json.loads(settings.get("keywords", "[]"))
        if kind == "pt2":
            with path.open("rb") as file:
                self.program = torch.export.load(file)
            if device != "cpu":  # Moving the module would leave the devices that are written into its graph.
                from torch.export.passes import move_to_device_pass

                self.program = move_to_device_pass(self.program, device)
            self.inner = self.program.module()
        elif kind == "torchscript":
            self.inner = torch.jit.load(path, map_location=device).eval()
        elif kind == "aoti":
            self.inner = _Package(path)
        elif kind == "recording":
            self.inner = load_recording(path)
        elif kind == "huggingface":
            self.inner = load_checkpoint(path.parent).to(device)
        else:
            inner, self.example = _build(path, settings["factory"])
            if weights := settings.get("weights"):
                _load_weights(inner, path.parent / weights)
            self.inner = inner.to(device).eval()
        specs = self.program.graph_signature.input_specs if self.program else []
        self.arguments = [spec.arg for spec in specs if spec.kind.name == "USER_INPUT"]

    def parameter_names(self) -> tuple[list[str], int]:
        """Returns the names of the parameters of `forward`, and how many of them are required."""
        if isinstance(self.inner, torch.jit.ScriptModule):
            arguments = self.inner.forward.schema.arguments[1:]
            return [one.name for one in arguments], sum(not one.has_default_value() for one in arguments)
        parameters = inspect.signature(self.inner.forward).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        return [one.name for one in named], sum(one.default is one.empty for one in named)

    def forward(self, *tensors: Any) -> Any:
        if self.program:
            given = iter(tensors)
            leaves = [one.value if hasattr(one, "value") else next(given) for one in self.arguments]
            positional, named = _pytree.tree_unflatten(leaves, self.program.call_spec.in_spec)
            return self.inner(*positional, **named)
        if not self.keywords:
            return self.inner(*tensors)
        results = self.inner(**dict(zip(self.keywords, tensors, strict=True)))
        if self._is_from_hub:
            return {name: value for name, value in results.items() if isinstance(value, torch.Tensor)}
        return results


def named_tensors(result: Any, name: str = "") -> dict[str, Any]:
    """Returns a result's tensors by name.

    A dict's keys name its tensors, and others are `output`, or `output_0` and so on.
    """
    if isinstance(result, torch.Tensor):
        return {name or "output": result}
    if isinstance(result, tuple) and hasattr(result, "_asdict"):
        result = result._asdict()
    parts = []
    if isinstance(result, Mapping):
        parts = [(f"{name}.{key}" if name else str(key), part) for key, part in result.items()]
    elif isinstance(result, tuple | list):
        parts = [(f"{name or 'output'}_{index}", part) for index, part in enumerate(result)]
    return {key: tensor for prefix, part in parts for key, tensor in named_tensors(part, prefix).items()}


def named_outputs(result: Any) -> dict[str, Any]:
    return {name: tensor.detach() for name, tensor in named_tensors(result).items()}
