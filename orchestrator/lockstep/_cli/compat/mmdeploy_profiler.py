"""Turns the flags of MMDeploy's profiler into a case, and prints the result as that tool's tables."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from lockstep._base.diagnostics import Diagnostic
from lockstep._base.errors import UsageError
from lockstep._base.progress import Progress
from lockstep._base.text import plain
from lockstep._cli.compat import mm_configs
from lockstep._cli.printing import run_and_print
from lockstep._config.case_names import case_name
from lockstep._config.preprocessing import IMAGE_SUFFIXES, Preprocessing
from lockstep._config.scenarios import NEW_BATCHES
from lockstep._config.specs import CaseSpec, Request, RunSettings, TimingSpec
from lockstep._config.values import OPENMMLAB, SHAPE
from lockstep._data.kinds import data_kind
from lockstep._data.mm_pipelines import config_preprocessing
from lockstep._engines.backends import parse_backends
from lockstep._engines.discovery import engines, model_formats
from lockstep._models.exports import opened
from lockstep._models.openmmlab import read_config
from lockstep._models.sources import WeightsOnly, format_of
from lockstep._render.sentences import sentence
from lockstep._runtime.pool import ServicePool
from lockstep._schema.report import Case
from lockstep._workflows.run import Plan

# MMDeploy lists these beside a model: external data, and TVM's names of inputs and outputs.
_COMPANIONS = (".data", ".txt", ".json")


def _show(case: Case, console: Console, timing: TimingSpec) -> None:
    if not (results := [result for result in case.results if result.latency_ms]):
        return
    shape = next((one.shape for one in case.inputs if len(one.shape) == 4), case.inputs[0].shape)
    sides = shape[1:3] if len(shape) == 4 and shape[3] in (1, 3) and shape[1] not in (1, 3) else shape[1:][-2:]
    settings = Table(box=box.ASCII, show_header=False)
    rows = {"batch size": shape[0], "shape": "x".join(map(str, sides))}
    for title, value in (rows | {"iterations": timing.iterations, "warmup": timing.warmup}).items():
        settings.add_row(title, str(value))
    console.print("----- Settings:", settings, sep="\n")
    for result in results:
        table = Table("Stats", *(Column(title, justify="right") for title in ("Latency/ms", "FPS")), box=box.ASCII)
        for name in ("mean", "median", "min", "max"):
            latency_ms = getattr(result.latency_ms, name) / shape[0]
            table.add_row(name.title(), f"{latency_ms:.3f}", f"{1000 / latency_ms:.3f}")
        title = f"Results of {result.label}" if len(case.results) > 1 else "Results"
        console.print(plain(f"----- {title}:"), table, sep="\n")
    console.print("As in MMDeploy, latency is per image and excludes preprocessing. Below, it is per batch.\n")


def _from_configs(
    paths: Sequence[Path], overrides: Sequence[str], settings: RunSettings, *, builds_model: bool
) -> tuple[str, Preprocessing]:
    progress, notes = Progress(), list[Diagnostic]()
    with contextlib.closing(ServicePool(settings, progress)) as services:
        deploy = read_config(paths[0], [], services)
        engine = mm_configs.engine_of(deploy, paths[0])
        model = read_config(paths[1], overrides, services, "mmpretrain" if builds_model else "mmengine")
    mm_configs.check_overrides(model, overrides, builds_model=builds_model)
    images = config_preprocessing(model, notes)
    for note in () if builds_model else notes:  # The case itself has them otherwise.
        progress.say(f"{note.severity}: {sentence(note)}")
    size = mm_configs.image_size(deploy)
    if size and images.size:
        return engine, images.scaled_to((size[0], size[1]))
    return engine, images.with_options({"resize": size})


def _is_checkpoint(model: str) -> bool:
    """Tells weights from a TorchScript model, which may have the same suffix."""
    try:
        format_of(model)
    except UsageError as error:
        return isinstance(error, WeightsOnly)
    return False


def run_as_mmdeploys_profiler(
    paths: Sequence[Path],
    files: Sequence[str],
    request: Request,
    shape: str | None,
    suffixes: Sequence[str],
    overrides: Sequence[str],
    *,
    as_json: bool,
) -> int:
    if len(paths) not in (1, 3):
        raise UsageError("profile takes IMAGE_DIR, or DEPLOY_CFG MODEL_CFG IMAGE_DIR, before --model")
    if odd := next((text for text in overrides if "=" not in text or len(paths) == 1), None):
        raise UsageError(f"--cfg-options {odd}: write KEY=VALUE, and give the two configs that it changes")
    if (size := SHAPE.read("--shape", shape) if shape else None) and len(size) != 2:
        raise UsageError(f"--shape {shape}: write it as HxW, as in 800x1344")
    if any(request.given[key] for key in ("inputs", "labels", "metric", "min_accuracy", "max_drop")):
        raise UsageError("profile times IMAGE_DIR alone: for other --inputs, and for accuracy, use run")
    models = [files[0], *(file for file in files[1:] if Path(file).suffix.lower() not in _COMPANIONS)]
    checkpoints = [model for model in models if len(paths) == 3 and _is_checkpoint(model)]
    engine, images = "", Preprocessing()
    if len(paths) == 3:
        engine, images = _from_configs(paths, overrides, request.settings, builds_model=bool(checkpoints))
    if size and images.size:  # What the pipeline crops off stays in proportion.
        images, size = images.scaled_to((size[0], size[1])), None
    specs = []
    for model in models:
        source = f"{OPENMMLAB}{paths[1]}" if model in checkpoints else model
        kind = format_of(source)
        own = next((name for name, one in engines().items() if kind in one.formats), "onnxruntime")
        spec = CaseSpec.of(
            source,
            weights=Path(model) if model in checkpoints else None,
            config_overrides=tuple(overrides),
            name=case_name(model) if len(models) == 1 else model,
            # As in MMDeploy, a PyTorch model runs on PyTorch whatever the deploy config says.
            backends=parse_backends([engine if engine and kind == "onnx" else own]),
            sources=(paths[-1],),
            resize=size,
            image_suffixes=tuple(f".{suffix.lower().lstrip('.')}" for suffix in suffixes) or IMAGE_SUFFIXES,
            # As that tool does, it gives each call new images and reads no more of them than that.
            scenario=NEW_BATCHES,
            has_extra_sets=False,
            compares_top1=False,
            records_noise=False,
        )
        if engine not in ("", own) and kind != "onnx" and not model_formats()[kind].exports_onnx:
            raise UsageError(f"{paths[0]} is for {engine}, which cannot run {model}")
        if data_kind(spec) != "images":
            raise UsageError(f"{paths[-1]} holds no images ({' '.join(spec.inputs.image_suffixes)})")
        spec = opened(request.applied_to(spec))
        specs.append(spec.updated(images=spec.inputs.images.over(images)))
    show = functools.partial(_show, timing=specs[0].timing)
    return run_and_print(Plan(specs, request.settings), as_json=as_json, verbose=True, show_too=show)
