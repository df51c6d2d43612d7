"""Runs the pairs of releases or commits that the search asks for."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lockstep._base.cache import scratch_folder
from lockstep._base.errors import FINDING, NO_RESULT, OK, UsageError
from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec, Request, RunSettings
from lockstep._engines.backends import parse_backend
from lockstep._engines.discovery import engines, family_of
from lockstep._models.case_files import CaseFiles
from lockstep._output.reports import RunFolder, reporting
from lockstep._runner.cases import CaseJob, run_here
from lockstep._runner.follow_ups import command_for
from lockstep._runtime.launchers.choice import choose_launcher
from lockstep._schema.bisection import Bisection, Subject
from lockstep._schema.files import report_json
from lockstep._schema.report import Case, Report
from lockstep._workflows.bisect.commits import Commits
from lockstep._workflows.bisect.releases import Releases
from lockstep._workflows.bisect.search import Bisector
from lockstep._workflows.run import case_for, outputs_folder
from lockstep._workflows.suite.resuming import case_key, kept_cases

_ONE_BACKEND = "bisect takes one -b: an engine with its options, and no version, wheel, image or address"
_CALLS_FOR_A_PEAK = 6
_TITLES = {OK: "No change was found", FINDING: "A change was found", NO_RESULT: "Results are missing"}


def _has_slowed(found: Bisection) -> bool:
    return any(x.speed and x.speed.ratio > 1 and x.new == found.first_changed and not x.stock for x in found.steps)


@dataclass(frozen=True)
class Search:
    """Says what is searched for, and where."""

    first: str
    last: str
    subject: Subject = "outputs"
    pre: bool = False
    repository: str | None = None
    # This shell command builds a wheel in a copy of the repository.
    build: str | None = None
    resume: bool = False


@contextlib.contextmanager
def _candidates(text: str, search: Search, platform: str, progress: Progress) -> Iterator[Releases | Commits]:
    if (search.repository is None) != (search.build is None):
        raise UsageError("--repo and --build go together: the command builds a wheel in a copy of the repository")
    name, _, options = text.partition(":")
    # An engine that a wheel of the repository adds need not be installed.
    if search.repository is None or name in engines():
        backend = parse_backend(text)
        if not backend.engine or "@" in name or backend.wheel or backend.adapter_wheel or backend.image:
            raise UsageError(_ONE_BACKEND)
        text = backend.text
    elif not name.replace("-", "_").isidentifier() or options.startswith("//"):
        raise UsageError(_ONE_BACKEND)
    if search.repository is None or search.build is None:
        yield Releases(backend, search.first, search.last, platform, pre=search.pre)
        return
    with scratch_folder() as scratch:
        commits = Commits(text, search.repository, search.build, scratch, progress, keeps_failures=search.resume)
        commits.list_between(search.first, search.last)
        yield commits


def _case(model: str, subject: Subject, request: Request) -> CaseSpec:
    spec = case_for(model, request.with_options(backends=None)).updated(records_noise=False)
    if request.settings.export:
        raise UsageError("bisect has no --export: run the release that you want with it")
    for flag in spec.timing.gates:
        raise UsageError(f"bisect has no {flag}: --on finds any clear change")
    if subject == "speed":
        return spec
    # Only a peak needs more than one call.
    calls = spec.timing.iterations or (_CALLS_FOR_A_PEAK if subject == "memory" else 1)
    return spec.updated(
        warmup=spec.timing.warmup or 0, iterations=calls, compared_cost="" if subject == "outputs" else subject
    )


class _PairRunner:
    """Adds a case to the report for each pair. With --resume, it takes those that the folder holds already."""

    def __init__(
        self,
        spec: CaseSpec,
        candidates: Releases | Commits,
        settings: RunSettings,
        folder: RunFolder,
        progress: Progress,
        *,
        resume: bool,
    ) -> None:
        self._progress = progress
        self._spec, self._candidates, self._settings, self._folder = spec, candidates, settings, folder
        self._kept = kept_cases(folder.path) if resume else {}
        self._files = CaseFiles()

    def __call__(self, old: str, new: str, stock: bool) -> Case:
        cases, settings = self._folder.report.cases, self._settings
        name = f"{self._spec.name}: {new} against {old}{', stock' if stock else ''}"
        pair = self._spec.updated(
            name=name, backends=tuple(self._candidates.backend(x, stock=stock) for x in (old, new))
        )
        key = case_key(pair, self._files, [settings.launcher, settings.profile, settings.save_outputs and len(cases)])
        if key in self._kept:
            self._folder.take_outputs(*self._kept[key])
            cases.append(self._kept[key][0])
            return cases[-1]

        def publish(job: CaseJob, case: Case, _is_finished: bool) -> None:
            cases[job.number - 1 :] = [case]

        run_here(
            [CaseJob(len(cases) + 1, pair, settings, outputs_folder(self._folder, settings))], self._progress, publish
        )
        cases[-1].key = key
        self._folder.save_progress(cases[-1])
        return cases[-1]


def _search(found: Bisection, candidates: Releases | Commits, spec: CaseSpec, text: str, run_pair: _PairRunner) -> None:
    engine, family = (engines().get(name) for name in (candidates.engine, family_of(candidates.engine)))
    is_stock = bool(engine and parse_backend(text).options.get("stock") == "true")
    bisector = Bisector(found, run_pair, engine.package if engine else "", candidates.quick, strict=spec.check.strict)
    bisector.search(try_stock=bool(family and "stock" in family.options) and not is_stock)


def bisect(
    model: str, search: Search, request: Request, progress: Progress, tidy: Callable[[Report], None] = lambda _: None
) -> tuple[Bisection, RunFolder]:
    """`tidy` may change the report before it is written."""
    texts, settings = [*(request.given.get("backends") or ())], request.settings
    if len(texts) != 1:
        raise UsageError(_ONE_BACKEND)
    if search.resume and not settings.out:
        raise UsageError("--resume needs --out, the folder of the earlier search")
    spec, launcher = _case(model, search.subject, request), choose_launcher(settings.launcher, progress)
    with (
        _candidates(texts[0], search, launcher.platform, progress) as candidates,
        reporting(settings.out, ["bisect.json"], is_resumed=search.resume) as folder,
    ):
        found = Bisection(
            engine=candidates.engine, on=search.subject, releases=candidates.names, commits=candidates.subjects
        )
        run_pair = _PairRunner(
            spec, candidates, settings.updated(launcher=launcher.name), folder, progress, resume=search.resume
        )
        try:
            _search(found, candidates, spec, texts[0], run_pair)
            if found.first_changed and found.last_unchanged and _has_slowed(found):
                ends = [candidates.backend(name).text for name in (found.last_unchanged, found.first_changed)]
                found.layers_command = command_for("layers", spec, ends, settings)
        finally:
            if found.steps:
                folder.staging.write("bisect.json", report_json(found))
        assert found.exit_code is not None
        report = folder.report
        report.exit_code, report.summary = found.exit_code, found.summary
        report.title = "The result is unclear" if found.is_unclear else _TITLES[found.exit_code]
        if found.exit_code == FINDING and not found.first_changed:
            report.title = "A check failed"
        tidy(report)
    return found, folder
