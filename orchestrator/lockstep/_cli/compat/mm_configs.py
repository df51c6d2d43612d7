"""Reads MMDeploy's two configs. They are Python code, so a service runs them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep._base.artifacts import Artifact
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.progress import Progress
from lockstep._base.python_files import with_bases
from lockstep._config.preprocessing import Preprocessing
from lockstep._engines.backends import Backend
from lockstep._engines.discovery import engines_and_tools
from lockstep._runtime.pool import ServicePool
from lockstep._workload.transforms import transformed

Config = Mapping[str, Any]
_ENGINES = {"onnxruntime": "onnxruntime", "pytorch": "pytorch", "torchscript": "pytorch", "tvm": "tvm"}
_COLOUR_SWITCHES = ("to_rgb", "bgr_to_rgb", "rgb_to_bgr")


def read_config(path: Path, overrides: Sequence[str], services: ServicePool, progress: Progress) -> Config:
    engine = engines_and_tools()["mmengine"]
    reader, source = Backend(engine.name, engine.name, engine, engine.version), Artifact("mmengine", with_bases(path))
    try:
        folder = transformed(
            reader, "configs", source, {"overrides": json.dumps(overrides)}, services, progress, f"Reading {path}"
        )
    except BackendFailure as failure:
        if failure.status == "unsupported":
            raise UsageError(f"{path}: {failure.message}") from failure
        raise
    config: Config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    return config


def _at(config: Any, *keys: str) -> Any:
    for key in keys:
        config = config.get(key) if isinstance(config, Mapping) else None
    return config


def engine_of(deploy: Config, path: Path) -> str:
    if not (kind := _at(deploy, "backend_config", "type")):
        raise UsageError(f"{path} has no backend_config with a type: the deploy config comes first, then the model's")
    if str(kind) not in _ENGINES:
        raise UsageError(f"{path} is for the backend {kind}, which Lockstep lacks; it has {', '.join(_ENGINES)}")
    return _ENGINES[kind]


def image_size(deploy: Config) -> list[int] | None:
    """Returns the height and the width, which the config has the other way round."""
    shape = _at(deploy, "ir_config", "input_shape") or _at(deploy, "onnx_config", "input_shape")
    return shape[::-1] if isinstance(shape, list) else None


def _normalize_steps(pipeline: Any, path: str) -> Iterator[tuple[str, Config]]:
    for index, step in enumerate(pipeline if isinstance(pipeline, list) else ()):
        if isinstance(step, Mapping):
            yield from [(f"{path}.{index}", step)] if step.get("type") == "Normalize" else []
            yield from _normalize_steps(step.get("transforms"), f"{path}.{index}.transforms")


def _normalising_table(model: Config) -> tuple[str, Config]:
    """Returns its key too. Old configs normalise in the pipeline, and new ones in the model."""
    pipelines = ("test_dataloader.dataset.pipeline", "data.test.pipeline", "test_pipeline")
    steps = [step for key in pipelines for step in _normalize_steps(_at(model, *key.split(".")), key)]
    preprocessors = [(key, _at(model, *key.split("."))) for key in ("model.data_preprocessor", "data_preprocessor")]
    tables = [*preprocessors, *steps[:1], ("img_norm_cfg", model.get("img_norm_cfg"))]
    known = [(key, table) for key, table in tables if isinstance(table, Mapping)]
    return next(((key, table) for key, table in known if table.get("mean")), known[0] if known else ("", {}))


def check_overrides(model: Config, overrides: Sequence[str]) -> None:
    """Refuses a key that Lockstep does not read, since the user would believe that it had been applied."""
    table_key, table = _normalising_table(model)
    switches = [name for name in _COLOUR_SWITCHES if table.get(name)] or _COLOUR_SWITCHES
    read = [f"{table_key or 'model.data_preprocessor'}.{name}" for name in ("mean", "std", *switches)]
    for key in (override.partition("=")[0] for override in overrides):
        if not any(f"{key}.".startswith(f"{one}.") or one.startswith(f"{key}.") for one in read):
            same = [one for one in read if one.rpartition(".")[2] == key.rpartition(".")[2]]
            advice = f"did you mean {same[0]}?" if same else f"only these keys are read: {', '.join(read)}"
            raise UsageError(f"--cfg-options {key} changes nothing in this run: {advice}")


def normalisation(model: Config) -> Preprocessing:
    """Returns the config's preprocessing. OpenMMLab reads images as BGR from 0 to 255."""
    _, table = _normalising_table(model)
    is_rgb = table.get("bgr_to_rgb") or table.get("rgb_to_bgr") or table.get("to_rgb", table.get("type") == "Normalize")
    figures = {"mean": table.get("mean"), "std": table.get("std"), "white": 255}
    return Preprocessing().with_options({**figures, "channel_order": "rgb" if is_rgb else "bgr"})
