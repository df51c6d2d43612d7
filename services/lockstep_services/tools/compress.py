"""The `compress` transform: one step of a pipeline. Its data, and the step before, lie in `.compress`."""

import json
from pathlib import Path

import torch

from lockstep_proto._host import describe_host
from lockstep_services.engine_api.adapter import TransformJob, refusing
from lockstep_services.engines.pytorch.native import Model
from lockstep_services.tools.compression.rows import Rows
from lockstep_services.tools.compression.steps import CompressionSteps


def transform(order: TransformJob) -> tuple[str, list[Path]]:
    torch.set_num_threads(describe_host()["cores"])  # its own default knows nothing of a container's quota
    sent, module = order.source.parent / ".compress", None
    with refusing("PyTorch cannot work on it"):
        if order.format == "factory":
            module = Model(order.source, order.format, order.settings)
        baseline = sent / "baseline.onnx" if module else order.source
        workshop = CompressionSteps(baseline, module, json.loads(order.settings.get("outputs", "[]")), order.progress)
        before = sent / "before" if (sent / "before").exists() else None
        workshop.run(order.options["tool"], json.loads(order.options["settings"]), Rows(sent), before, order.folder)
    return "stage", sorted(order.folder.iterdir())
