"""The `compress` transform runs one step of a pipeline. Its data and the previous step's files lie in `.compress`."""

import json
from pathlib import Path

import torch

from lockstep_common.host import describe_host
from lockstep_services.engine_api.adapter import TransformJob, refusing
from lockstep_services.engines.pytorch.native import Model
from lockstep_services.tools.compression.rows import Rows
from lockstep_services.tools.compression.steps import CompressionSteps


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    # PyTorch's own default ignores a container's quota.
    torch.set_num_threads(describe_host()["cores"])
    sent, module = job.source.parent / ".compress", None
    with refusing("PyTorch cannot work on it"):
        if job.format == "factory":
            module = Model(job.source, job.format, job.settings)
        baseline = sent / "baseline.onnx" if module else job.source
        steps = CompressionSteps(baseline, module, json.loads(job.settings.get("outputs", "[]")), job.progress)
        before = sent / "before" if (sent / "before").exists() else None
        steps.run(job.options["tool"], json.loads(job.options["settings"]), Rows(sent), before, job.folder)
    return "stage", sorted(job.folder.iterdir())
