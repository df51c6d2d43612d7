"""The Python interface. docs/python.md has examples."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from lockstep._base.errors import OK, UsageError
from lockstep._base.progress import Progress
from lockstep._cli.flags import LauncherName, RunFlags
from lockstep._cli.run import case_for, run_settings
from lockstep._output.reports import reporting
from lockstep._render import wording
from lockstep._runner.cases import run_cases
from lockstep._schema.files import new_report
from lockstep._schema.outcome import exit_code
from lockstep._schema.report import Report
from lockstep_proto._tensors import Array

_Path = str | os.PathLike[str]
_Tensors = Mapping[str, ArrayLike] | np.ndarray[Any, Any]


def _given(value: _Path | _Tensors) -> Path | Mapping[str, Array]:
    if isinstance(value, str | os.PathLike):
        return Path(value)
    return (
        {name: np.asarray(part) for name, part in value.items()}
        if isinstance(value, Mapping)
        else {"": np.asarray(value)}
    )


def run(
    model: _Path,
    backends: Sequence[str] = (),
    *,
    weights: _Path | None = None,
    output_names: Sequence[str] = (),
    inputs: _Path | _Tensors | Sequence[_Path | _Tensors] | None = None,
    expected: _Path | _Tensors | None = None,
    labels: _Path | None = None,
    encoding: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    tolerance: float | Mapping[str, float] | None = None,
    warmup: int | None = None,
    iterations: int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    timeout: float = 900,
    launcher: Literal["docker", "local"] | None = None,
    out: _Path | None = None,
) -> Report:
    """Does what `lockstep run` does, and returns the report. It prints nothing, and writes files only into `out`.

    The arguments mean what the flags of those names do. Bad ones raise UsageError. A backend that fails or differs
    raises nothing: that is in the report.
    """
    counts = {"batch_size": (batch_size, 1), "seed": (seed, 0), "warmup": (warmup, 0), "iterations": (iterations, 1)}
    for name, (count, least) in (counts | {"threads": (threads, 1)}).items():
        if count is not None and count < least:
            raise UsageError(f"{name} must be at least {least}, not {count}")
    if launcher not in (None, *LauncherName):
        raise UsageError(f"launcher is docker or local, not {launcher!r}")
    by_output = tolerance if isinstance(tolerance, Mapping) else {} if tolerance is None else {"": tolerance}
    flags = RunFlags(
        backend=[backends] if isinstance(backends, str) else list(backends),
        weights=Path(weights) if weights else None,
        output_name=[output_names] if isinstance(output_names, str) else list(output_names),
        labels=Path(labels) if labels else None,
        encoding=encoding,
        shape=[f"{name}={'x'.join(map(str, shape))}" for name, shape in (shapes or {}).items()],
        dim=[f"{name}={size}" for name, size in (dims or {}).items()],
        batch_size=batch_size,
        seed=seed,
        tolerance=[f"{name}={value}" for name, value in by_output.items()],
        warmup=warmup,
        iterations=iterations,
        threads=threads,
        device=device,
        timeout=timeout,
        launcher=LauncherName(launcher) if launcher else None,
        out=Path(out) if out else None,
    )
    sets = (
        []
        if inputs is None
        else [*inputs]
        if isinstance(inputs, Sequence) and not isinstance(inputs, str)
        else [inputs]
    )
    spec = case_for(os.fspath(model), flags)
    if sets:  # an export's golden outputs go with its own inputs only
        spec = replace(spec, inputs=tuple(map(_given, sets)), expected=None)
    if expected is not None:
        spec = replace(spec, expected=_given(expected))

    with reporting(flags.out) if out else contextlib.nullcontext() as folder:
        report = folder.report if folder else new_report()
        run_cases(report, [spec], run_settings(flags, folder), Progress(quiet=True), lambda _: None)
        report.exit_code, report.command = exit_code(report), []
    return report


def assert_agree(report: Report) -> None:
    """Raises AssertionError, with what differs, unless the outputs were compared and agree and no result is missing."""
    __tracebackhide__ = True  # pytest then points at the caller
    # By default a backend may refuse the model, as long as two others agree.
    is_checked = all(any(pair.agrees for pair in case.agreement) for case in report.cases)
    if report.cases and is_checked and not report.error and exit_code(report) == OK:
        return
    lines = [line for case in report.cases for line in (f"{case.name}: {case.summary}", *wording.problems(case))]
    commands = [wording.shell_line(case.locate_command) for case in report.cases if case.locate_command]
    raise AssertionError("\n  ".join([*(lines or ["the report has no cases"]), *commands]))
