"""Turns the flags of MegEngine's tool into a case, and prints the result as that tool's lines."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from lockstep._base.errors import UsageError
from lockstep._base.files import first_bytes
from lockstep._base.text import plain, printable, shape_text
from lockstep._cli.printing import run_and_print
from lockstep._config.specs import Request
from lockstep._config.values import SHAPE
from lockstep._data.input_sets import read_sets
from lockstep._data.pickles import read_pickle
from lockstep._engines.backends import Backend, parse_backend, with_paths
from lockstep._engines.discovery import engine_named
from lockstep._render import remarks, wording
from lockstep._schema.report import Case, Result
from lockstep._workflows.run import Plan, case_for
from lockstep_proto._tensors import Array

_DEVICE = re.compile(r"(?:cpu|xpu)(?:x|[0-9]*|:default)(?::[0-9]+)?|multithread(?::default:)?([0-9]+)(?::[0-9]+)?")
_GPU = re.compile(r"(?:gpu|cuda:?)(?:x|([0-9]*))(?::[0-9]+)?")
_REWRITES = re.compile(r"io.*|.*(hw|chw).*|fuse-.*")


@dataclass(frozen=True)
class Printing:
    with_rms: bool
    is_verbose: bool
    log: Path | None
    as_json: bool


def _placed(request: Request) -> Request:
    """Translates the tool's device. It runs on one thread, unless the device has more."""
    device, threads = request.given["device"] or "cpu", request.given["threads"]
    if gpu := _GPU.fullmatch(device):
        return request.with_options(device=f"cuda:{int(gpu[1] or 0)}")
    if not (cpu := _DEVICE.fullmatch(device)):
        raise UsageError(f"--device {device}: there are cpux, cpuN, gpux, gpuN and multithreadN:0")
    return request.with_options(device="cpu", threads=(int(cpu[1] or 1) or 1) if threads is None else threads)


def _with_flags(backend: Backend, given: Mapping[str, Any]) -> Backend:
    switches = {name: "true" for name, value in given.items() if value is True}
    if "dump-cpp-model" in given:
        switches["embed-input"] = "true"
    # That tool starts from a graph with no optimisation at all.
    plain_graph = {"stock": "true", "graph-opt": "false"}
    if not any(value == "true" and _REWRITES.fullmatch(name) for name, value in backend.options.items()):
        plain_graph["optimize-for-inference"] = "false"
    options = {**plain_graph, **backend.options, **switches}
    parse_backend(f"megengine:{','.join(switches)}".rstrip(":"))  # This refuses options that do not go together.
    return with_paths(replace(backend, options=options), {k: v for k, v in given.items() if isinstance(v, Path)})


def _shapes(descriptors: str, batch_size: int | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for entry in filter(None, map(str.strip, descriptors.split(";"))):
        name, _, sizes = entry.rpartition(":")
        if not name or name in shapes:
            raise UsageError(f"--input-desc {entry}: write each input once, as in data:1,3,224,224;label:1")
        shape = SHAPE.read("--input-desc", sizes)
        shapes[name] = (batch_size or shape[0], *shape[1:])
    return shapes


def _loaded(path: Path, batch_size: int | None) -> Mapping[str, Array]:
    is_pickle = not first_bytes(path, "--load-input-data").startswith((b"PK", b"\x93NUMPY"))
    data: Any = read_pickle(path) if is_pickle else read_sets(path, "--load-input-data")[0].arrays
    arrays = data if isinstance(data, dict) else {"": data}
    if not all(isinstance(name, str) and isinstance(array, np.ndarray) for name, array in arrays.items()):
        raise UsageError(f"--load-input-data {path} must hold a NumPy array, or a dict of them by name")
    if not batch_size:
        return arrays
    for name, array in arrays.items():
        if not array.ndim or not len(array) or batch_size % len(array):
            rows = f"{len(array) if array.ndim else 0} rows of {name or path}"
            raise UsageError(f"--batchsize {batch_size} must be a multiple of the {rows}")
    return {name: np.repeat(array, batch_size // len(array), axis=0) for name, array in arrays.items()}


def _lines(case: Case, result: Result, printing: Printing) -> Iterator[str]:
    if len(case.results) > 1:
        yield f"{result.label}:"
    if printing.is_verbose:
        yield from (f"input {one.name}: {one.dtype} {shape_text(one.shape)}" for one in case.inputs)
        yield from (f"{title}: {text}" for title, text in wording.circumstances(result).items())
    # The tool counts samples where an input is called data, and else batches.
    rows = next((one.shape[0] for one in case.inputs if one.name == "data" and one.shape), None)
    total_s, calls = 0.0, (pair for one in result.rounds for pair in zip(one.calls, one.samples_ms, strict=False))
    for index, (call, device_ms) in enumerate(calls):
        total_s += call.duration_ms / 1000
        speed = f"{(index + 1) * (rows or 1) / total_s:.3f}{'sample' if rows else 'batch'}/s"
        line = f"iter {index}: duration={call.duration_ms / 1000:.4f}({device_ms / 1000:.4f})s"
        line += f" average={total_s / (index + 1):.4f}s avg_speed={speed} time={total_s:.4f}s"
        figures = ", ".join("nan" if value is None else f"{value:.3g}" for value in call.output_rms)
        yield f"{line} output_rms=[{figures}]" if printing.with_rms else line


def _append(log: Path, lines: list[str]) -> None:
    try:
        with log.open("a", encoding="utf-8") as file:
            file.writelines(f"{printable(line)}\n" for line in lines)
    except OSError as error:
        raise UsageError(f"--log {log}: {error.strerror}") from error


def run_as_megengines_tool(
    net: str,
    request: Request,
    arguments: Mapping[str, Any],
    descriptors: str | None,
    data: Path | None,
    printing: Printing,
) -> int:
    """Runs the case. Those of `arguments` that are options of the engine go to every megengine backend."""
    given = {name: value for name, value in arguments.items() if name in engine_named("megengine").options and value}
    if (rewrites := [*filter(_REWRITES.fullmatch, given)]) and "optimize-for-inference" not in given:
        raise UsageError(f"--enable-{rewrites[0]} needs --optimize-for-inference")
    spec = case_for(net, _placed(request).with_options(backends=request.given["backends"] or ["megengine"]))
    ours = [backend for backend in spec.backends if backend.engine and backend.engine.name == "megengine"]
    if given and not ours:
        raise UsageError(f"--{next(iter(given))} is for MegEngine, which none of the backends is")
    batch_size = spec.inputs.shape.batch_size
    spec = spec.updated(
        backends=tuple(_with_flags(b, given) if b in ours else b for b in spec.backends),
        shapes={**spec.inputs.shape.shapes, **_shapes(descriptors or "", batch_size)},
        sources=(_loaded(data, batch_size),) if data else spec.inputs.sources,
        # As that tool does, it draws one uniform set and times the copies too.
        draws_one_uniform_set=True,
        has_extra_sets=False,
        with_copies=True,
        compares_top1=False,
        records_noise=False,
    )
    if data and (descriptors or spec.inputs.distributions or request.given["inputs"]):
        raise UsageError("--load-input-data gives shapes and values: drop --input-desc, --rng and --inputs")
    if printing.log:
        _append(printing.log, [])

    def show(case: Case, console: Console) -> None:
        lines = [line for result in case.results for line in _lines(case, result, printing)]
        for line in lines:
            console.print(plain(line), soft_wrap=True)
        if printing.log:
            _append(printing.log, lines + wording.problems(case) + remarks.on_what_ran(case))

    return run_and_print(Plan([spec], request.settings), as_json=printing.as_json, verbose=True, show_too=show)
