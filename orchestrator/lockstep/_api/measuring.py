"""Provides the functions that time models and cross-check their outputs."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from lockstep._api.calls import Call, call_with
from lockstep._api.results import Report
from lockstep._base.errors import OK
from lockstep._base.progress import Progress
from lockstep._config.scenarios import GENERATE, THROUGHPUT
from lockstep._output.reports import reporting
from lockstep._render import wording
from lockstep._runtime.keeper import Keeper, keeping
from lockstep._schema.outcome import exit_code
from lockstep._workflows.run import Plan, case_for, run_plan
from lockstep._workflows.suite.planning import plan_suite

_Path = str | os.PathLike[str]


def _run_plan(plan: Plan, call: Call) -> Report:
    out = plan.settings.out
    saving = reporting(out, is_resumed=plan.is_resumed, is_checked_later=True) if out else contextlib.nullcontext()
    with saving as folder:
        report = run_plan(plan, folder, Progress(quiet=True), lambda _: None)
        call.tidy(report)
    found = Report._of(report)
    found._folder = out and out.absolute()
    return found


def run(
    model: Any,
    backends: Sequence[str] = (),
    *,
    example_inputs: Any = None,
    weights: _Path | None = None,
    output_names: Sequence[str] = (),
    inputs: Any = None,
    expected: Any = None,
    labels: Any = None,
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

    The model is a path, a name, an onnx.ModelProto, or a torch.nn.Module with `example_inputs`. `inputs` are paths,
    arrays, sentences or PIL images.

    Every other flag is an argument too, named as in a suite file. A bad argument raises UsageError. A backend that
    fails or differs raises nothing, and is in the report.
    """
    named = {name: value for name, value in locals().items() if name not in ("model", "options")}
    with call_with(model, named | options) as call:
        return _run_plan(Plan([case_for(call.model, call.request)], call.request.settings), call)


def throughput(model: Any, backends: Sequence[str] = (), *, max_latency: float | None = None, **options: Any) -> Report:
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
    with call_with(name, {"backends": backends or None, "resume": resume, **options}) as call:
        return _run_plan(plan_suite(call.model, call.request, Progress(quiet=True), scheduler, resume=resume), call)


@contextlib.contextmanager
def keep_services() -> Iterator[None]:
    """Keeps the services that the calls in the block start, so that later calls need not start them again."""
    with keeping(Keeper()):
        yield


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
