"""Provides the functions that look for a regression, or for the node, the release or the graph that shows a fault."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from lockstep._api.calls import call_with, request_of
from lockstep._api.results import Bisection, Comparison, Fuzzing, Location, Report
from lockstep._base.cache import scratch_folder
from lockstep._base.errors import UsageError
from lockstep._base.progress import Progress
from lockstep._config.values import amount, as_list, one_of, whole
from lockstep._schema.files import report_json
from lockstep._workflows.bisect import workflow as bisecting
from lockstep._workflows.compare.reports import compare_reports, gates_of
from lockstep._workflows.fuzz import workflow as fuzzing
from lockstep._workflows.locate.workflow import locate_fault

_Path = str | os.PathLike[str]


def _stored(given: Report | _Path, folder: Path) -> Path:
    if isinstance(given, str | os.PathLike):
        return Path(given)
    if not isinstance(given, Report):
        raise UsageError(f"compare takes reports or their paths, and not a {type(given).__name__}")
    folder.mkdir()
    (folder / "report.json").write_text(report_json(given), encoding="utf-8")
    if given._folder:
        (folder / "outputs").symlink_to(given._folder / "outputs")
    return folder


def compare(
    old: Report | _Path,
    new: Report | _Path,
    *,
    max_slowdown: float | None = None,
    max_memory_rise: float | None = None,
    max_load_rise: float | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    strict: bool = False,
) -> Comparison:
    """Does what `lockstep compare` does, for two reports or their paths."""
    limits = {"max_slowdown": max_slowdown, "max_memory_rise": max_memory_rise, "max_load_rise": max_load_rise}
    gates = gates_of(request_of({**limits, "tolerance": tolerance, "strict": strict}))
    with scratch_folder() as scratch:
        paths = _stored(old, scratch / "old"), _stored(new, scratch / "new")
        return Comparison._of(compare_reports(*paths, gates))


def locate(model: Any, backends: Sequence[str], **options: Any) -> Location:
    """Does what `lockstep locate` does. `options` are as for `run`, and the reproducer is kept only in `out`."""
    with call_with(model, {"backends": backends, **options}) as call:
        found, folder = locate_fault(call.model, call.request_with_folder, Progress(quiet=True), call.tidy)
        return Location._of(found, exit_code=folder.report.exit_code)


def bisect(
    model: Any,
    backend: str,
    first: str,
    last: str,
    *,
    on: Literal["outputs", "speed", "memory", "load"] = "outputs",
    pre: bool = False,
    repo: _Path | None = None,
    build: str | None = None,
    resume: bool = False,
    **options: Any,
) -> Bisection:
    """Does what `lockstep bisect` does. `first` and `last` are --from and --to, and `options` are as for `run`."""
    subject = one_of("outputs", "speed", "memory", "load").read("on", on)
    search = bisecting.Search(first, last, subject, pre, None if repo is None else os.fspath(repo), build, resume)
    with call_with(model, {"backends": as_list(backend), "resume": resume, **options}) as call:
        found, _ = bisecting.bisect(call.model, search, call.request_with_folder, Progress(quiet=True), call.tidy)
        found.layers_command = [] if str(call.scratch) in " ".join(found.layers_command) else found.layers_command
        return Bisection._of(found)


def fuzz(
    backends: Sequence[str] = (),
    *,
    max_time: float | None = None,
    graphs: int | None = None,
    seed: int = 0,
    like: Any = None,
    example_inputs: Any = None,
    operators: Sequence[str] = (),
    known: _Path | None = None,
    regressions: bool = False,
    rewrites: bool = False,
    bisect: bool = False,
    resume: bool = False,
    scheduler: str | None = None,
    threads: int = 1,
    timeout: float = 30,
    device: str = "cpu",
    launcher: Literal["docker", "local"] | None = None,
    out: _Path | None = None,
) -> Fuzzing:
    """Does what `lockstep fuzz` does. `like` is a model as for `run`, and the reproducers are kept only in `out`."""
    options: dict[str, Any] = {"backends": backends or None, "seed": seed, "threads": threads, "timeout": timeout}
    options |= {"device": device, "launcher": launcher, "out": out, "resume": resume, "example_inputs": example_inputs}
    with call_with("" if like is None else like, options) as call:
        search = fuzzing.Search(
            max_time_s=None if max_time is None else amount(zero_allowed=False).read("max_time", max_time),
            graphs=None if graphs is None else whole(1).read("graphs", graphs),
            like=call.model or None,
            operators=as_list(operators),
            known=None if known is None else Path(known),
            regressions=regressions,
            rewrites=rewrites,
            bisect=bisect,
            resume=resume,
            scheduler=scheduler,
        )
        found, _ = fuzzing.fuzz(search, call.request_with_folder, Progress(quiet=True))
        return Fuzzing._of(found)
