"""`lockstep bisect`: its flags, its runs and what it prints."""

import sys
from dataclasses import replace

from packaging.version import Version
from rich.console import Console

from lockstep._base.errors import FINDING, NO_RESULT, OK, UsageError
from lockstep._base.progress import Progress
from lockstep._base.text import plain
from lockstep._cli.flags import RunFlags
from lockstep._cli.run import case_for, run_settings
from lockstep._engines.backends import Backend
from lockstep._output.reports import reporting
from lockstep._runner.cases import run_cases
from lockstep._runtime.environments.releases import Release, list_releases, release_named
from lockstep._runtime.launchers.choice import choose_launcher
from lockstep._schema.differences import changes_text
from lockstep._schema.files import report_json
from lockstep._schema.report import Case
from lockstep._workflows.bisect.search import Bisection, Bisector, Subject

_TITLES = {OK: "No change was found", FINDING: "A change was found", NO_RESULT: "Results are missing"}


def _releases(backend: Backend, first: str, last: str, platform: str, pre: bool) -> list[Release]:
    assert backend.engine
    start, end = (Version(release_named(backend.engine, version, platform).version) for version in (first, last))
    if start >= end:
        raise UsageError(f"--from {first} must be an earlier release than --to {last}")
    return [
        release
        for release in list_releases(backend.engine, platform)
        if start <= (version := Version(release.version)) <= end
        and (version in (start, end) or (not release.is_yanked and (pre or not version.is_prerelease)))
    ]


def _at(backend: Backend, version: str, stock: bool) -> Backend:
    assert backend.engine
    options = "stock" if stock else backend.text.partition(":")[2]
    text = f"{backend.engine.name}@{version}{':' if options else ''}{options}"
    return replace(
        backend, label=text, text=text, version=version, options={"stock": "true"} if stock else backend.options
    )


def _show(found: Bisection, console: Console) -> None:
    for step in found.steps:
        title = f"{step.new} against {step.old}{', stock' * step.stock}"
        console.print(plain(f"{title}: {step.verdict}", "red" if step.verdict == "changed" else ""))
    lines = [f"Stepped over {version}: {reason}" for version, reason in found.skipped.items()]
    if found.first_changed:
        others = changes_text(found.changed_packages) or "none"
        lines.append(f"Other packages that changed since {found.last_unchanged}: {others}")
    if any(step.stock for step in found.steps):
        stock = {
            True: "changes too, so the cause lies in the engine or its dependencies",
            False: "does not change, so the cause lies in what Lockstep's configuration uses",
            None: f"gave no answer: {found.steps[-1].reason}",
        }
        lines.append(f"{found.engine}:stock {stock[found.stock_changes]}")
    console.print(plain(f"\n{found.summary}", "bold"))
    for line in lines + [f"warning: {warning}" for warning in found.warnings]:
        console.print(plain(line))


def bisect_releases(model: str, first: str, last: str, subject: Subject, pre: bool, flags: RunFlags) -> int:
    spec, progress = case_for(model, flags), Progress()
    backend = spec.backends[0] if len(spec.backends) == 1 else None
    if not backend or not backend.engine or "@" in backend.text.partition(":")[0] or backend.wheel or backend.image:
        raise UsageError("bisect takes one -b: an engine with its options, and no version, wheel, image or address")
    if flags.export:
        raise UsageError("bisect has no --export: run the release that you want with it")
    if flags.max_slowdown is not None:
        raise UsageError("bisect has no --max-slowdown: --on speed finds any clear change")
    if subject == "outputs":
        spec = replace(spec, warmup=spec.warmup or 0, iterations=spec.iterations or 1)
    engine, launcher = backend.engine, choose_launcher(flags.launcher, progress)
    releases = _releases(backend, first, last, launcher.platform, pre)
    found = Bisection(engine=engine.name, on=subject, releases=[release.version for release in releases])
    with reporting(flags.out, ["bisect.json"]) as folder:
        report, settings = folder.report, replace(run_settings(flags, folder), launcher=launcher.name)

        def run_pair(old: str, new: str, stock: bool) -> Case:
            name = f"{spec.name}: {new} against {old}{', stock' * stock}"
            pair = replace(spec, name=name, backends=(_at(backend, old, stock), _at(backend, new, stock)))
            run_cases(report, [pair], settings, progress, lambda _: None)
            return report.cases[-1]

        quick = [release.version for release in releases if release.conda_date or not engine.conda_package]
        try:
            is_stock = backend.options.get("stock") == "true"
            Bisector(found, run_pair, engine.package, quick).search(
                try_stock="stock" in engine.options and not is_stock
            )
        finally:
            if found.steps:
                folder.staging.write("bisect.json", report_json(found))
        assert found.exit_code is not None
        report.exit_code, report.summary = found.exit_code, found.summary
        report.title = "The result is unclear" if found.is_unclear else _TITLES[found.exit_code]
    console = Console(highlight=False, quiet=flags.json)
    _show(found, console)
    console.print(plain(f"Report: {folder.path / 'bisect.json'}"), soft_wrap=True)
    if flags.json:
        sys.stdout.write(report_json(found))
    return found.exit_code
