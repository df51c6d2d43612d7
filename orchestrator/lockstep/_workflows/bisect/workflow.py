"""Lists an engine's releases, and runs the pairs of them that the search asks for."""

from dataclasses import replace

from packaging.version import Version

from lockstep._base.errors import FINDING, NO_RESULT, OK, UsageError
from lockstep._base.progress import Progress
from lockstep._config.specs import Request
from lockstep._engines.backends import Backend, parse_backend
from lockstep._engines.discovery import engine_named
from lockstep._output.reports import RunFolder, reporting
from lockstep._runner.cases import CaseJob, run_here
from lockstep._runner.follow_ups import command_for
from lockstep._runtime.environments.releases import Release, list_releases, release_named
from lockstep._runtime.launchers.choice import choose_launcher
from lockstep._schema.bisection import Bisection, Subject
from lockstep._schema.files import report_json
from lockstep._schema.report import Case
from lockstep._workflows.bisect.search import Bisector
from lockstep._workflows.run import case_for, outputs_folder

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
    if stock:
        engine = engine_named(backend.engine.family)
        text = f"{engine.name}@{version}:stock"
        plain = replace(backend, engine=engine, options={"stock": "true"}, records=None)
        return replace(plain, label=text, text=text, version=version)
    options = backend.text.partition(":")[2]
    text = f"{backend.engine.name}@{version}{':' if options else ''}{options}"
    # Each release has a default database of its own.
    records = parse_backend(text).records if backend.has_database else backend.records
    return replace(backend, label=text, text=text, version=version, records=records)


def _has_slowed(found: Bisection) -> bool:
    return any(x.speed and x.speed.ratio > 1 and x.new == found.first_changed and not x.stock for x in found.steps)


def bisect_releases(
    model: str, first: str, last: str, subject: Subject, pre: bool, request: Request
) -> tuple[Bisection, RunFolder]:
    spec, settings, progress = case_for(model, request), request.settings, Progress()
    backend = spec.backends[0] if len(spec.backends) == 1 else None
    if not backend or not backend.engine or "@" in backend.text.partition(":")[0] or backend.wheel or backend.image:
        raise UsageError("bisect takes one -b: an engine with its options, and no version, wheel, image or address")
    if settings.export:
        raise UsageError("bisect has no --export: run the release that you want with it")
    if spec.timing.max_slowdown is not None:
        raise UsageError("bisect has no --max-slowdown: --on speed finds any clear change")
    spec = spec.updated(records_noise=False)
    if subject == "outputs":
        spec = spec.updated(warmup=spec.timing.warmup or 0, iterations=spec.timing.iterations or 1)
    engine, launcher = backend.engine, choose_launcher(settings.launcher, progress)
    releases = _releases(backend, first, last, launcher.platform, pre)
    found = Bisection(engine=engine.name, on=subject, releases=[release.version for release in releases])
    with reporting(settings.out, ["bisect.json"]) as folder:
        report, settings = folder.report, settings.updated(launcher=launcher.name)

        def publish(job: CaseJob, case: Case, _is_finished: bool) -> None:
            report.cases[job.number - 1 :] = [case]

        def run_pair(old: str, new: str, stock: bool) -> Case:
            name = f"{spec.name}: {new} against {old}{', stock' if stock else ''}"
            pair = spec.updated(name=name, backends=(_at(backend, old, stock), _at(backend, new, stock)))
            job = CaseJob(len(report.cases) + 1, pair, settings, outputs_folder(folder, settings))
            run_here([job], progress, publish)
            return report.cases[-1]

        quick = [release.version for release in releases if release.conda_date or not engine.conda_package]
        try:
            is_stock = backend.options.get("stock") == "true"
            Bisector(found, run_pair, engine.package, quick, strict=spec.check.strict).search(
                try_stock="stock" in engine_named(engine.family).options and not is_stock
            )
            if found.first_changed and found.last_unchanged and _has_slowed(found):
                ends = [_at(backend, version, False) for version in (found.last_unchanged, found.first_changed)]
                found.layers_command = command_for("layers", spec, [one.text for one in ends], request.settings)
        finally:
            if found.steps:
                folder.staging.write("bisect.json", report_json(found))
        assert found.exit_code is not None
        report.exit_code, report.summary = found.exit_code, found.summary
        report.title = "The result is unclear" if found.is_unclear else _TITLES[found.exit_code]
        if found.exit_code == FINDING and not found.first_changed:
            report.title = "A check failed"
    return found, folder
