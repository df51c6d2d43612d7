"""`lockstep profile`: the flags of MMDeploy's profiler as a case, and the case as that tool's tables."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from lockstep._base.errors import UsageError
from lockstep._base.progress import Progress
from lockstep._base.text import plain
from lockstep._cli.compat import mm_configs
from lockstep._cli.flags import RunFlags
from lockstep._cli.run import overridden, run_and_report
from lockstep._config.preprocessing import IMAGE_SUFFIXES, Preprocessing
from lockstep._config.specs import CaseSpec, parse_preprocessing
from lockstep._engines.backends import parse_backends
from lockstep._onnx.shapes import parse_shape
from lockstep._runtime.pool import ServicePool
from lockstep._schema.report import Case
from lockstep._workload.sources import case_name, format_of
from lockstep._workload.workload import data_kind

_ENGINES = {"onnx": "onnxruntime", "mge": "megengine", "tvm-library": "tvm"}
# What MMDeploy lists beside a model: external data, and TVM's names of inputs and outputs.
_COMPANIONS = (".data", ".txt", ".json")


def _show(case: Case, console: Console, flags: RunFlags) -> None:
    if not (results := [result for result in case.results if result.latency_ms]):
        return
    shape = next((one.shape for one in case.inputs if len(one.shape) == 4), case.inputs[0].shape)
    sides = shape[1:3] if len(shape) == 4 and shape[3] in (1, 3) and shape[1] not in (1, 3) else shape[1:][-2:]
    settings = Table(box=box.ASCII, show_header=False)
    for row in (
        ("batch size", shape[0]),
        ("shape", "x".join(map(str, sides))),
        ("iterations", flags.iterations),
        ("warmup", flags.warmup),
    ):
        settings.add_row(*map(str, row))
    console.print("----- Settings:", settings, sep="\n")
    for result in results:
        table = Table("Stats", *(Column(title, justify="right") for title in ("Latency/ms", "FPS")), box=box.ASCII)
        for name in ("mean", "median", "min", "max"):
            latency_ms = getattr(result.latency_ms, name) / shape[0]
            table.add_row(name.title(), f"{latency_ms:.3f}", f"{1000 / latency_ms:.3f}")
        console.print(plain(f"----- Results{f' of {result.label}' * (len(case.results) > 1)}:"), table, sep="\n")
    console.print("As in MMDeploy, latency is per image and excludes preprocessing. Below, it is per batch.\n")


def _from_configs(paths: Sequence[Path], overrides: Sequence[str], flags: RunFlags) -> tuple[str, Preprocessing]:
    progress = Progress()
    with contextlib.closing(ServicePool(flags.launcher, flags.timeout, progress)) as services:
        deploy = mm_configs.read_config(paths[0], [], services, progress)
        engine = mm_configs.engine_of(deploy, paths[0])
        model = mm_configs.read_config(paths[1], overrides, services, progress)
    mm_configs.check_overrides(model, overrides)
    return engine, parse_preprocessing({"resize": mm_configs.image_size(deploy)}, mm_configs.normalisation(model))


def run_as_mmdeploys_profiler(
    paths: Sequence[Path],
    files: Sequence[str],
    flags: RunFlags,
    shape: str | None,
    suffixes: Sequence[str],
    overrides: Sequence[str],
) -> int:
    if len(paths) not in (1, 3):
        raise UsageError("profile takes IMAGE_DIR, or DEPLOY_CFG MODEL_CFG IMAGE_DIR, before --model")
    if odd := next((text for text in overrides if "=" not in text or len(paths) == 1), None):
        raise UsageError(f"--cfg-options {odd}: write KEY=VALUE, and give the two configs that it changes")
    if shape and len(parse_shape(shape)) != 2:
        raise UsageError(f"--shape {shape}: write it as HxW, as in 800x1344")
    if flags.inputs or flags.labels or flags.metric or flags.min_accuracy or flags.max_drop:
        raise UsageError("profile times IMAGE_DIR alone: for other --inputs, and for accuracy, use run")
    engine, images = _from_configs(paths, overrides, flags) if len(paths) == 3 else ("", Preprocessing())
    models = [files[0], *(file for file in files[1:] if Path(file).suffix.lower() not in _COMPANIONS)]
    specs = []
    for model in models:
        own = _ENGINES.get(kind := format_of(model), "pytorch")
        spec = CaseSpec(
            name=case_name(model) if len(models) == 1 else model,
            model=model,
            # As in MMDeploy, a PyTorch model runs on PyTorch whatever the deploy config says.
            backends=parse_backends([engine if engine and kind == "onnx" else own]),
            inputs=(paths[-1],),
            images=parse_preprocessing({"resize": shape}, Preprocessing()),
            image_suffixes=tuple(f".{suffix.lower().lstrip('.')}" for suffix in suffixes) or IMAGE_SUFFIXES,
            habits="mmdeploy",
        )
        if engine not in ("", own) and own in ("tvm", "megengine"):
            raise UsageError(f"{paths[0]} is for {engine}, which cannot run {model}")
        if data_kind(spec) != "images":
            raise UsageError(f"{paths[-1]} holds no images ({' '.join(spec.image_suffixes)})")
        spec = overridden(spec, flags)
        specs.append(replace(spec, images=spec.images.over(images)))
    return run_and_report(specs, flags, lambda case, console: _show(case, console, flags))
