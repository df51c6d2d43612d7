"""Turns a suite's name and the user's options into a plan."""

import contextlib
import functools
from dataclasses import replace

from lockstep._base.errors import UsageError
from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec, Request
from lockstep._config.suite_files import load_suite
from lockstep._models.case_files import CaseFiles
from lockstep._models.exports import opened
from lockstep._workflows.against import with_baselines
from lockstep._workflows.run import Plan
from lockstep._workflows.suite.resuming import case_key, finished_cases, latest_folder


def _opened_if_whole(spec: CaseSpec) -> CaseSpec:
    """Opens an export. A damaged one is reported when its case runs, so that it does not stop the suite."""
    with contextlib.suppress(UsageError):
        return opened(spec)
    return spec


def plan_suite(name: str, request: Request, progress: Progress, scheduler: str | None, *, resume: bool) -> Plan:
    files = CaseFiles()
    settings = request.settings
    keys = {}
    specs = [_opened_if_whole(request.applied_to(spec)) for spec in load_suite(name)]
    specs = with_baselines(specs, settings.against)
    for number, spec in enumerate(specs, 1):
        # Saved outputs are named by their case's place.
        exports = settings.export, settings.export_inputs
        others = [settings.launcher, settings.profile, exports, settings.save_outputs and number]
        keys[spec.name] = case_key(spec, files, others)
    plan = Plan(specs, settings, keys)
    if resume:
        out = settings.out or latest_folder(specs, keys)
        finished = finished_cases(out, keys) if out else {}
        plan = replace(plan, settings=settings.updated(out=out), finished=finished, is_resumed=True)
        progress.say(f"Resuming: {len(finished)} of {len(specs)} cases are finished, and have not changed.")
    if scheduler:
        if settings.export:
            raise UsageError("--export would stay on the workers: drop it, or --scheduler")
        from lockstep._workflows.fleet.dispatch import run_on_fleet

        plan = replace(plan, executor=functools.partial(run_on_fleet, scheduler, files))
    return plan
