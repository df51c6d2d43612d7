"""From flags to cases, and from cases to a report on the screen and on disk."""

import contextlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rich.console import Console

from lockstep._backend import parse_backends
from lockstep._case import Extras
from lockstep._cli.flags import RunFlags
from lockstep._cli.values import amount, assignments, tolerances
from lockstep._data.distributions import parse_distributions
from lockstep._errors import UsageError
from lockstep._output.folders import make_folder
from lockstep._output.reports import RunFolder, reporting
from lockstep._progress import Progress
from lockstep._report.files import report_json
from lockstep._report.outcome import exit_code, gate_slowdown
from lockstep._report.schema import Case
from lockstep._report.terminal import Terminal
from lockstep._run import Runner, RunSettings, run_cases, run_here
from lockstep._workload.exports import opened
from lockstep._workload.shapes import ShapeRequest, parse_shape
from lockstep._workload.sources import case_name
from lockstep._workload.spec import CaseSpec, parse_gates, parse_preprocessing

_AS_THEY_ARE = (
    "weights", "expected", "tokenizer", "labels", "classes", "metric", "seed", "threads", "device", "warmup",
    "iterations", "encoding",
)  # fmt: skip


def _shape_request(base: ShapeRequest, flags: RunFlags) -> ShapeRequest:
    shapes, dims = dict(base.shapes), dict(base.dims)
    for name, text in assignments("--shape", flags.shape, "input_ids=1x128"):
        try:
            shapes[name] = parse_shape(text)
        except UsageError as error:
            raise UsageError(f"--shape {name}: {error}") from None
    for name, text in assignments("--dim", flags.dim, "sequence_length=128"):
        if not re.fullmatch("[1-9][0-9]*", text):
            raise UsageError(f"--dim {name}: {text!r} is no whole number above zero")
        dims[name] = int(text)
    return ShapeRequest(shapes, dims, flags.batch_size or base.batch_size)


def overridden(spec: CaseSpec, flags: RunFlags, *, is_one_of_many: bool = False) -> CaseSpec:
    metric, names = flags.metric or spec.metric, ("resize", "crop", "mean", "std", "white", "channel_order")
    given: dict[str, Any] = {
        "backends": parse_backends(flags.backend) if flags.backend else None,
        "shape": _shape_request(spec.shape, flags),
        "output_names": tuple(flags.output_name or ()) or None,
        "inputs": tuple(flags.inputs or ()) or None,
        "distributions": {**spec.distributions, **parse_distributions(flags.rng or ())},
        "images": parse_preprocessing({name: getattr(flags, name) for name in names}, spec.images),
        **parse_gates(flags.min_accuracy, flags.max_drop, has_metric=bool(metric)),
        "tolerances": {**spec.tolerances, **tolerances(flags.tolerance)},
        "unordered": (*spec.unordered, *(flags.unordered or ())),
        "max_time_s": None if flags.max_time is None else amount("--max-time", flags.max_time, zero_allowed=False),
        **{name: getattr(flags, name) for name in _AS_THEY_ARE},
    }
    spec = replace(spec, **{name: value for name, value in given.items() if value is not None})
    # A damaged export is reported when its case runs, so that it does not stop a suite.
    with contextlib.suppress(*[UsageError] if is_one_of_many else []):
        return opened(spec)
    return spec


def case_for(model: str, flags: RunFlags) -> CaseSpec:
    return overridden(CaseSpec(case_name(model), model), flags)


def run_settings(flags: RunFlags, folder: RunFolder | None) -> RunSettings:
    if flags.export:
        make_folder(flags.export, "--export")
    timeout_s = amount("--timeout", flags.timeout, zero_allowed=False)
    outputs_folder = folder.staging.files if folder and flags.save_outputs else None
    return RunSettings(flags.launcher, timeout_s, outputs_folder, Extras(flags.profile, flags.export))


@dataclass(frozen=True)
class SuitePlan:
    """What a suite adds to a run. The mappings are keyed by the case's name."""

    keys: Mapping[str, str] = field(default_factory=dict)
    # The cases that are kept from earlier runs, each with the folder of its saved outputs.
    finished: Mapping[str, tuple[Case, Path]] = field(default_factory=dict)
    runner: Runner = run_here
    is_resumed: bool = False


def run_and_report(
    specs: Sequence[CaseSpec],
    flags: RunFlags,
    show_too: Callable[[Case, Console], None] = lambda *_: None,
    plan: SuitePlan | None = None,
) -> int:
    if flags.max_slowdown is not None:
        amount("--max-slowdown", flags.max_slowdown, zero_allowed=True)
        if any(len(spec.backends) == 1 for spec in specs):
            raise UsageError("--max-slowdown compares with the first backend: name at least two with -b")
        if any(spec.iterations == 1 for spec in specs):
            raise UsageError("--max-slowdown needs more than one timed call: raise --iterations, or drop it")
    console = Console(highlight=False, quiet=flags.json)
    terminal, plan = Terminal(console), plan or SuitePlan()

    def on_case(case: Case) -> None:
        if flags.max_slowdown is not None:
            gate_slowdown(case, flags.max_slowdown)
        if key := plan.keys.get(case.name):
            case.key = key
            folder.save_progress(case)
        show_too(case, console)
        terminal.show_case(case)

    with reporting(flags.out, is_resumed=plan.is_resumed, is_checked_later=True) as folder:
        for case, source in plan.finished.values():
            folder.take_outputs(case, source)
            terminal.show_case(case)
        report, settings = folder.report, run_settings(flags, folder)
        settings = replace(settings, extras=replace(settings.extras, on_start=folder.save_progress))
        if len(specs) == 1 and plan.runner is run_here:  # A mistake in the command is named before one in the folder.
            settings = replace(settings, on_loaded=folder.check)
        else:
            folder.check()
        finished = {name: case for name, (case, _) in plan.finished.items()}
        run_cases(report, specs, settings, Progress(), on_case, finished, plan.runner)
        report.exit_code = exit_code(report)
        if flags.json:
            sys.stdout.write(report_json(report))
    terminal.show_end(report, f"{folder.path / 'report.json'}, with report.html beside it")
    return report.exit_code
