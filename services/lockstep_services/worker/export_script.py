"""Runs the model in this folder. It needs only NumPy and the engine that versions.txt names.

    python run.py [INPUTS [OUTPUTS]] [--time [SECONDS]]

INPUTS is an .npz file, or a folder of them. From Python, `model = Model()` loads it once, and `model(inputs)` turns
arrays by name into arrays by name.
"""

import argparse
import ctypes
import functools
import json
import os
import platform
import runpy
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).absolute().parent
_padding = runpy.run_path(str(HERE / "padding.py"))
Arrays = Mapping[str, Any]


def _settings(folder: Path) -> Any:
    return json.loads((folder / "model.json").read_text(encoding="utf-8"))


def _check_cpu(needs: Mapping[str, Any]) -> None:
    """Raises here, since compiled code would end the process with an illegal instruction."""
    if needs and sys.platform == "linux":
        if needs["architecture"] != platform.machine():
            raise RuntimeError(f"the model is compiled for {needs['architecture']}, and this is {platform.machine()}")
        present = set(Path("/proc/cpuinfo").read_text().split())
        if missing := [name for name in needs["features"] if name not in present]:
            raise RuntimeError(f"the model needs a CPU with {', '.join(missing)}: export it again for this one")


class _Build:
    def __init__(self, engine: Mapping[str, Any], folder: Path) -> None:
        self._engine, self._folder, self._settings = engine, folder, _settings(folder)
        self.shapes = {name: tuple(shape) for name, (_, shape) in self._settings["timed_inputs"].items()}
        self.free_axes = self._settings["free_axes"]

    @functools.cached_property
    def call(self) -> Callable[[Arrays], Arrays]:
        _check_cpu(self._settings.get("cpu", {}))
        if "load" not in self._engine:
            return functools.partial(self._engine["run"], self._folder, self._settings)
        loaded: Callable[[Arrays], Arrays] = self._engine["load"](self._folder, self._settings)
        return loaded

    def takes(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        return self.free_axes == "all" or bool(_padding["differs_only_in"](self.free_axes, shapes, self.shapes))


class Model:
    def __init__(self) -> None:
        self.settings = settings = _settings(HERE)
        # The model was timed with these variables, and with these settings of glibc's allocator.
        os.environ.update(settings["environment"])
        if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
            for parameter, value in settings["mallopt"]:
                libc.mallopt(parameter, value)
        engine = runpy.run_path(str(HERE / "engine.py"))
        self._builds = [_Build(engine, HERE / name) for name in settings["builds"]]
        self._calls = [build.call for build in self._builds]
        # A build for the sizes that were not timed is loaded when one comes.
        self._builds += [_Build(engine, HERE / name) for name in settings.get("further_builds", ())]

    def _checked(self, inputs: Arrays) -> dict[str, Any]:
        arrays = {}
        for name, (dtype, _) in self.settings["timed_inputs"].items():
            if name not in inputs:
                raise ValueError(f"the input {name!r} is missing")
            given = np.asarray(inputs[name])
            low, high = self.settings.get("index_ranges", {}).get(name, (None, None))
            # An engine that does not check an index would read outside its table.
            if high and given.size and not low <= given.min() <= given.max() < high:
                raise ValueError(f"{name!r} must lie from {low} to {high - 1}, not from {given.min()} to {given.max()}")
            arrays[name] = given.astype(dtype, casting="same_kind", copy=False)
        return arrays

    def __call__(self, inputs: Arrays) -> dict[str, Any]:
        arrays, padding = self._checked(inputs), self.settings.get("padding", {})
        shapes = _padding["shapes_of"](arrays)
        for build in self._builds:
            if build.takes(shapes):
                return dict(build.call(arrays))
            if padding and _padding["fits"](shapes, build.shapes, padding):
                outputs = build.call(_padding["padded"](arrays, build.shapes, padding))
                return dict(_padding["unpadded"](outputs, shapes, padding))
        made = self._builds[-1].shapes
        raise ValueError(f"the model was compiled for {made}, and cannot take {shapes}: export it with --dim NAME=A..B")

    def time(self, requests: Sequence[Arrays], seconds: float = 3) -> list[float]:
        """Returns the milliseconds of each call, over whole passes through the requests. The first pass warms up."""
        times: list[float] = []
        for inputs in requests:
            self(inputs)
        while not times or sum(times) < 1000 * seconds:
            for inputs in requests:
                began = time.perf_counter()
                self(inputs)
                times.append(1000 * (time.perf_counter() - began))
        return times


def _save(path: Path, outputs: Arrays) -> None:
    """Saves the outputs that are tensors. Strings are stored so that reading them needs no pickle."""
    tensors = {name: x.astype(str) if x.dtype == object else x for name, x in outputs.items() if hasattr(x, "dtype")}
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", nargs="?", type=Path, default=HERE / "inputs.npz")
    parser.add_argument("outputs", nargs="?", type=Path, help="a file, or for a folder of inputs a folder")
    parser.add_argument("--time", nargs="?", type=float, const=3, metavar="SECONDS", help="time the calls")
    options = parser.parse_args()
    is_folder = options.inputs.is_dir()
    if not (paths := sorted(options.inputs.glob("*.npz")) if is_folder else [options.inputs]):
        parser.error(f"{options.inputs} holds no .npz file")
    model, requests = Model(), [dict(np.load(path)) for path in paths]
    for path, inputs in zip(paths, requests, strict=True) if options.outputs or options.time is None else ():
        outputs = model(inputs)
        for name, array in outputs.items():
            print(name, *((array.dtype, array.shape) if hasattr(array, "shape") else [array]))
        if options.outputs:
            _save(options.outputs / path.name if is_folder else options.outputs, outputs)
    if options.time is not None:
        times = model.time(requests, options.time)
        p50, p99 = np.percentile(times, [50, 99])
        print(f"mean {np.mean(times):.4g} ms, p50 {p50:.4g} ms, p99 {p99:.4g} ms, over {len(times)} calls")


if __name__ == "__main__":
    main()
