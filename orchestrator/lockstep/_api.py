"""Provides the Python functions. docs/guides/python.md has examples."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from lockstep._base.errors import OK, UsageError
from lockstep._base.progress import Progress
from lockstep._config.options import Origin
from lockstep._config.scenarios import GENERATE, THROUGHPUT
from lockstep._config.specs import Request
from lockstep._output.reports import reporting
from lockstep._render import wording
from lockstep._schema.outcome import exit_code
from lockstep._schema.report import Report
from lockstep._workflows.run import Plan, case_for, run_plan
from lockstep._workflows.suite.planning import plan_suite

_Path = str | os.PathLike[str]
_Tensors = Mapping[str, ArrayLike] | np.ndarray[Any, Any]


def _run_plan(plan: Plan) -> Report:
    out = plan.settings.out
    saving = reporting(out, is_resumed=plan.is_resumed, is_checked_later=True) if out else contextlib.nullcontext()
    with saving as folder:
        report = run_plan(plan, folder, Progress(quiet=True), lambda _: None)
        report.command = []
    return report


def _request(options: Mapping[str, Any]) -> Request:
    if options.get("save_outputs") and not options.get("out"):
        raise UsageError("save_outputs needs `out`, the folder to save them in")
    return Request(options, Origin(prefix=""))


def run(
    model: _Path,
    backends: Sequence[str] = (),
    *,
    weights: _Path | None = None,
    output_names: Sequence[str] = (),
    inputs: _Path | _Tensors | Sequence[_Path | _Tensors] | None = None,
    expected: _Path | _Tensors | None = None,
    labels: _Path | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int | str] | None = None,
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
    **options: Any,
) -> Report:
    """Does what `lockstep run` does, and returns the report. It prints nothing, and writes only where it is told to.

    Every other flag is an argument too, named as in a suite file. A bad argument raises UsageError. A backend that
    fails or differs raises nothing, and is in the report.
    """
    named = {name: value for name, value in locals().items() if name not in ("model", "options")}
    request = _request(named | options)
    return _run_plan(Plan([case_for(os.fspath(model), request)], request.settings))


def throughput(
    model: _Path, backends: Sequence[str] = (), *, max_latency: float | None = None, **options: Any
) -> Report:
    """Does what `lockstep throughput` does, and returns the report. `options` are as for `run`."""
    return run(model, backends, scenario=THROUGHPUT, max_latency=max_latency, **options)


def generate(
    model: _Path,
    backends: Sequence[str] = (),
    *,
    prompt: str | None = None,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    **options: Any,
) -> Report:
    """Does what `lockstep generate` does, and returns the report. `options` are as for `run`."""
    options |= {"prompt": prompt, "prompt_tokens": prompt_tokens, "new_tokens": new_tokens}
    return run(model, backends, scenario=GENERATE, **options)


def suite(
    name: _Path, backends: Sequence[str] = (), *, resume: bool = False, scheduler: str | None = None, **options: Any
) -> Report:
    """Does what `lockstep suite` does, and returns the report. `options` are as for `run`, and override the file's."""
    if resume and not options.get("out"):
        raise UsageError("resume needs `out`, the folder of the earlier run")
    request = _request({"backends": backends or None, **options})
    return _run_plan(plan_suite(os.fspath(name), request, Progress(quiet=True), scheduler, resume=resume))


def assert_agree(report: Report) -> None:
    """Raises AssertionError, with what differs, unless the outputs were compared and the command would exit with 0."""
    __tracebackhide__ = True  # This makes pytest point at the caller.
    # By default a backend may refuse the model, as long as two others agree.
    is_compared = all(any(pair.agrees for pair in case.agreement) for case in report.cases)
    if is_compared and not report.error and exit_code(report) == OK:
        return
    lines = [line for case in report.cases for line in (f"{case.name}: {case.summary}", *wording.problems(case))]
    commands = [wording.shell_line(case.locate_command) for case in report.cases if case.locate_command]
    raise AssertionError("\n  ".join([*(lines or ["the report has no cases"]), *commands]))
