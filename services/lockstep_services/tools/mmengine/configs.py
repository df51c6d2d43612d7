"""The `configs` transform writes an mmengine config as JSON, with its bases and overrides applied."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config, DictAction

from lockstep_services.engine_api.adapter import TransformJob, refusing


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return value if isinstance(value, str | int | float | None) else str(value)


def read_config(job: TransformJob) -> Any:
    with refusing("mmengine cannot read it"):
        config = Config.fromfile(job.source, import_custom_modules=False)
    with refusing("--cfg-options do not fit it"):
        overrides = argparse.Namespace()
        DictAction([], "given")(None, overrides, json.loads(job.options.get("overrides", "[]")))
        config.merge_from_dict(overrides.given)
    return config


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    path = job.folder / "config.json"
    path.write_text(json.dumps(_plain(read_config(job).to_dict())), encoding="utf-8")
    return "json", [path]
