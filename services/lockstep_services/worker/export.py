"""Writes a folder that runs a prepared model without Lockstep."""

import importlib
import inspect
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from lockstep_common import padding
from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import Runner
from lockstep_services.worker.allocator import MMAP_THRESHOLD, TRIM_THRESHOLD
from lockstep_services.worker.buckets import BucketRunner

_FORMAT = 1
_Axes = Mapping[str, Sequence[int]]


def _save_build(
    runner: Runner, inputs: Mapping[str, Array], axes: _Axes, folder: Path, shared: Mapping[str, object]
) -> None:
    folder.mkdir(exist_ok=True)
    free = "all" if runner.build.any_shape else axes if runner.build.free_sizes else {}
    settings = {"format": _FORMAT, "free_axes": free, **runner.export(folder), **shared}
    settings["timed_inputs"] = {name: [array.dtype.name, array.shape] for name, array in inputs.items()}
    (folder / "model.json").write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")


def export(
    runner: Runner, package: str, inputs: Mapping[str, Array], axes: _Axes, environment: Mapping[str, str], folder: Path
) -> None:
    """`package` is the engine's. `inputs` are the first that were timed, and the others differ in these `axes`."""
    shared = {"environment": environment, "engine": package.rpartition(".")[2]}
    is_bucketed = isinstance(runner, BucketRunner)
    *smaller, largest = runner.buckets if isinstance(runner, BucketRunner) else [(runner, inputs)]
    names = [f"bucket-{number}" for number in range(1, len(smaller) + 1)]
    for name, bucket in zip(names, smaller, strict=True):
        _save_build(*bucket, {}, folder / name, shared)
    # These are glibc's M_MMAP_THRESHOLD and M_TRIM_THRESHOLD.
    mallopt = [[-3, MMAP_THRESHOLD], [-1, TRIM_THRESHOLD]]
    _save_build(*largest, {} if is_bucketed else axes, folder, {**shared, "builds": [*names, "."], "mallopt": mallopt})
    standalone = importlib.import_module(f"{package}.standalone")
    # An engine that extends another imports that one's function.
    shutil.copyfile(inspect.getfile(getattr(standalone, "load", None) or standalone.run), folder / "engine.py")
    shutil.copyfile(padding.__file__, folder / "padding.py")
    shutil.copyfile(Path(__file__).with_name("export_script.py"), folder / "run.py")
