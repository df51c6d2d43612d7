"""Runs the tools in the PyTorch service. Each step is cached by all that went into it, so a pipeline can resume."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep._base.artifacts import ArtifactFile
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._models.transforms import exporter, transformed
from lockstep._onnx.model import Model
from lockstep._runtime.pool import ServicePool
from lockstep._workflows.compress.data import RowFile
from lockstep._workflows.compress.pipeline import StepRunner


def remote_tools(name: str, model: Model, services: ServicePool) -> StepRunner:
    source = model.native if model.native and model.native.format == "factory" else model.onnx
    beside = Path(source.files[0].name).with_name(".compress")

    def sent(path: Path, as_name: str) -> ArtifactFile:
        return ArtifactFile.of(path, (beside / as_name).as_posix())

    def run(title: str, tool: str, settings: Mapping[str, Any], rows: RowFile, before: Path | None) -> Path:
        files = [*source.files, *(sent(path, path.name) for path in sorted(rows.folder.iterdir()))]
        if source.format == "factory":
            files.append(sent(model.files[0].path, "baseline.onnx"))
            files += [sent(one.path, one.name) for one in model.files[1:]]
        files += [sent(path, f"before/{path.name}") for path in sorted(before.glob("[!.]*"))] if before else []
        artifact = replace(source, files=files)
        options = {"tool": tool, "settings": json.dumps(settings)}
        running = f"Running {title}"
        resuming = f"Resuming: {title} was finished by an earlier run"
        try:
            return transformed(
                exporter(), "compress", artifact, options, services, services.progress, running, if_cached=resuming
            )
        except BackendFailure as failure:
            if failure.status == "unsupported":
                raise UsageError(f"cannot {tool} {name}: {failure.message}") from failure
            raise

    return run
