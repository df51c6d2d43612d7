"""`lockstep suite`."""

import functools
from dataclasses import replace

from lockstep._base.errors import UsageError
from lockstep._base.progress import Progress
from lockstep._cli.flags import RunFlags
from lockstep._cli.run import SuitePlan, overridden, run_and_report
from lockstep._config.suite_files import load_suite
from lockstep._workflows.suite.case_files import CaseFiles
from lockstep._workflows.suite.resuming import case_key, finished_cases, latest_folder


def run_suite(name: str, flags: RunFlags, scheduler: str | None, *, resume: bool) -> int:
    notes: list[str] = []
    specs, files = [overridden(spec, flags, is_one_of_many=True) for spec in load_suite(name, notes)], CaseFiles()
    for note in notes:
        Progress().say(f"note: {note}")
    settings = [flags.launcher, flags.max_slowdown, flags.profile, flags.export]
    # Saved outputs are named by their case's place.
    places = [flags.save_outputs and number for number in range(1, len(specs) + 1)]
    plan = SuitePlan({x.name: case_key(x, files, [*settings, place]) for x, place in zip(specs, places, strict=True)})
    if resume:
        flags = replace(flags, out=flags.out or latest_folder(plan.keys))
        plan = replace(plan, finished=finished_cases(flags.out, plan.keys) if flags.out else {}, is_resumed=True)
        Progress().say(f"Resuming: {len(plan.finished)} of {len(specs)} cases are finished, and have not changed.")
    if scheduler:
        if flags.export:
            raise UsageError("--export would stay on the workers: drop it, or --scheduler")
        from lockstep._workflows.fleet.dispatch import run_on_fleet

        plan = replace(plan, runner=functools.partial(run_on_fleet, scheduler, files))
    return run_and_report(specs, flags, plan=plan)
