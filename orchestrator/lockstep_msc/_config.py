"""Checks MSC's arguments, and turns them into a recipe."""

import enum
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep._base.errors import UsageError, choices
from lockstep._config.compression import CompressFlags, Distillation, Pruning, Quantization, Recipe
from lockstep._config.options import Origin
from lockstep._config.specs import CaseSpec, Request, RunSettings
from lockstep._engines.backends import Backend, parse_backend
from lockstep_proto._tensors import DTYPES


class ToolType(enum.StrEnum):
    PRUNER = "pruner"
    QUANTIZER = "quantizer"
    DISTILLER = "distiller"


class MSCStage(enum.StrEnum):
    PREPARE = "prepare"
    DISTILL = "distill"
    # Lockstep adds this one, for the data that the stages are measured on.
    TEST = "test"


_TOOLS: dict[str, tuple[str, Any]] = {
    ToolType.PRUNER: ("prune", Pruning),
    ToolType.QUANTIZER: ("quantize", Quantization),
    ToolType.DISTILLER: ("distill", Distillation),
}
_VERBOSITIES = ("info", "debug", "debug:1", "debug:2", "debug:3", "warn", "error", "critical")
# They set up and check MSC's own stages, which do not exist here.
_IGNORED = ("skip_config", "run_config", "baseline_type", "optimize_type")
_OF_A_RUN = ("launcher", "threads", "max_time", "min_accuracy", "max_drop", "export_inputs")
_OF_COMPRESS = ("calibration_samples", "max_error", "min_speedup")
_OPTIONS = (*_OF_A_RUN, *_OF_COMPRESS)
# This starts the user's loader, and stops it at its `max_batch`.
Loader = Callable[[], Iterable[Any]]


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Config:
    inputs: Sequence[Input]
    outputs: Sequence[str]
    backend: Backend
    loaders: Mapping[str, Loader]
    recipe: Recipe
    verbose: str
    dynamic: bool
    spec: CaseSpec
    settings: RunSettings
    min_speedup: float | None


def _input(given: Any) -> Input:
    try:
        name, shape, dtype = (given[key] for key in ("name", "shape", "dtype")) if isinstance(given, Mapping) else given
        found = Input(name, tuple(map(int, shape)), np.dtype(str(dtype).removeprefix("torch.")).name)
    except (TypeError, ValueError, KeyError):
        found = None
    if not found or not isinstance(found.name, str) or found.dtype not in DTYPES or min(found.shape, default=0) < 1:
        raise UsageError(f"inputs: {given!r} is no triple such as ('input', [1, 3, 32, 32], 'float32')")
    return found


def _loader(stage: str, given: Any) -> Loader:
    if stage not in [*MSCStage]:
        raise UsageError(f"dataset: there is no stage {stage!r}: {choices(str(stage), map(str, MSCStage))}")
    if not isinstance(given, Mapping) or not callable(given.get("loader")) or given.keys() - {"loader", "max_batch"}:
        raise UsageError(f"dataset: give {stage} as {{'loader': function}}, with 'max_batch' if you like")
    load, max_batch = given["loader"], given.get("max_batch")
    limit = max_batch if max_batch and max_batch > 0 else None
    return lambda: itertools.islice(load(), limit)


def _tool(given: Any) -> tuple[str, Any]:
    if not isinstance(given, str) and not (isinstance(given, Sequence) and len(given) == 2):
        raise UsageError(f"tools: {given!r} is no pair of a ToolType and its config")
    tool, config = (given, "default") if isinstance(given, str) else given
    if tool not in _TOOLS:
        raise UsageError(f"tools: there is no tool {tool!r}: {choices(str(tool), map(str, ToolType))}")
    config = {} if config == "default" else config
    if not isinstance(config, Mapping) or config.keys() - {"gym_configs", "options"}:
        raise UsageError(f"tools: the {tool}'s config is 'default', or a dict with 'gym_configs' or 'options'")
    settings = dict(config.get("options", {}))
    if gyms := config.get("gym_configs"):
        if tool == ToolType.DISTILLER or any(gym != "default" for gym in gyms):
            raise UsageError("tools: gym_configs is ['default'], for the pruner or the quantizer")
        settings["gym"] = True
    name, kind = _TOOLS[tool]
    return name, kind().with_options(settings, Origin(prefix=f"the {tool}'s option "))


def _recipe(tools: Sequence[Any], samples: int, loaders: Mapping[str, Loader]) -> Recipe:
    if len(chosen := dict(map(_tool, tools))) < len(tools):
        raise UsageError("tools: each may be given once")
    recipe = Recipe(**chosen, calibration_samples=samples)
    if (recipe.needs_samples or recipe.distill) and not loaders.keys() - {MSCStage.TEST}:
        raise UsageError("these tools need samples: give dataset a loader for MSCStage.PREPARE")
    return recipe


def read_config(
    inputs: Sequence[Any],
    outputs: Sequence[str],
    compile_type: str,
    dataset: Mapping[str, Any],
    tools: Sequence[Any],
    verbose: str,
    dynamic: bool,
    **options: Any,
) -> Config:
    for name in options.keys() - {*_OPTIONS, *_IGNORED}:
        raise UsageError(f"create_config has no argument {name!r}: {choices(name, _OPTIONS)}")
    if verbose not in _VERBOSITIES:
        raise UsageError(f"verbose cannot be {verbose!r}: {choices(str(verbose), _VERBOSITIES)}")
    taken, names = [*map(_input, inputs)], [outputs] if isinstance(outputs, str) else [*outputs]
    if not taken or not names or len({*names, *(one.name for one in taken)}) < len(names) + len(taken):
        raise UsageError("there must be inputs and outputs, each with a name of its own")
    if len({one.shape[0] for one in taken}) > 1:
        raise UsageError("inputs: each must have the batch as its first size")
    loaders = {stage: _loader(stage, given) for stage, given in dataset.items()}
    request = Request({name: options.get(name) for name in _OF_A_RUN}, Origin(prefix=""))
    spec = request.applied_to(CaseSpec("model").updated(source="the model", max_time_s=5))
    flags = CompressFlags().with_options({name: options.get(name) for name in _OF_COMPRESS}, request.origin)
    spec = spec.updated(max_error=flags.max_error)
    if spec.check.has_gates and MSCStage.TEST not in loaders:
        raise UsageError("min_accuracy and max_drop need a loader for MSCStage.TEST that yields (inputs, labels)")
    kind, separator, rest = compile_type.partition(":")
    backend = parse_backend({"torch": "pytorch"}.get(kind, kind) + separator + rest)
    recipe = _recipe(tools, flags.calibration_samples, loaders)
    return Config(taken, names, backend, loaders, recipe, verbose, dynamic, spec, request.settings, flags.min_speedup)
