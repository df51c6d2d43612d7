"""Runs a search from its options to its verdict."""

import functools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import onnx

from lockstep import __version__
from lockstep._base.diagnostics import Diagnostic, Finding, Note, Undecided
from lockstep._base.errors import NO_RESULT, UsageError, exit_code_of
from lockstep._base.progress import Progress, Update
from lockstep._config.specs import Request
from lockstep._fuzz.focus import Focus
from lockstep._fuzz.schemas import operators
from lockstep._output.reports import output_folder
from lockstep._render.sentences import add
from lockstep._runtime.pool import ServicePool
from lockstep._schema.files import command_words
from lockstep._schema.fuzzing import Cause, Coverage, FuzzedBackend, Fuzzing, KnownCause
from lockstep._schema.verdicts import judge
from lockstep._workflows.fuzz import stored
from lockstep._workflows.fuzz.lanes import explore_here
from lockstep._workflows.fuzz.ledger import Ledger
from lockstep._workflows.fuzz.origins import find_origins
from lockstep._workflows.fuzz.plan import Plan, make_plan
from lockstep_common.gpus import gpus
from lockstep_common.host import describe_host

_DEFAULT_TIME_S = 60.0
_SAVE_EVERY_S = 10.0


@dataclass(frozen=True)
class Search:
    """Holds the options that only this command has."""

    max_time_s: float | None = None
    graphs: int | None = None
    like: str | None = None
    operators: Sequence[str] = ()
    known: Path | None = None
    regressions: bool = False
    rewrites: bool = False
    bisect: bool = False
    resume: bool = False
    scheduler: str | None = None


def _new(plan: Plan, known: Sequence[Cause]) -> Fuzzing:
    focus = plan.focus
    possible = focus.asked_for or operators(max(focus.opsets))
    gpu_names = [] if plan.spec.timing.device == "cpu" else [gpu.name for gpu in gpus()]
    return Fuzzing(
        seed=plan.seed,
        lockstep_version=__version__,
        onnx_version=onnx.__version__,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        command=command_words(),
        cpu=" with ".join([describe_host()["cpu"], *dict.fromkeys(gpu_names)]),
        key=plan.key(),
        backends=[FuzzedBackend(label=one.label, backend=one.text) for one in plan.spec.backends],
        operators={name: Coverage() for name in sorted({*possible, *focus.left_out})},
        known=[KnownCause(cause=cause) for cause in known],
    )


def _resumed(folder: Path, new: Fuzzing) -> Fuzzing:
    found = stored.read_fuzzing(folder / stored.RESULT)
    if found.key != new.key or [one.cause for one in found.known] != [one.cause for one in new.known]:
        changed = "another seed, other backends, other graphs, other known findings or another release"
        raise UsageError(f"the search in {folder} had {changed}: drop --resume, or give the same options")
    return found.model_copy(update={"diagnostics": [], "notes": []})


def _check(search: Search, request: Request) -> None:
    if search.max_time_s is not None and not 0 < search.max_time_s < math.inf:
        raise UsageError(f"--max-time is a number of seconds above 0, not {search.max_time_s:g}")
    if search.resume and not request.settings.out:
        raise UsageError("--resume needs --out, the folder of the earlier search")
    if search.known and (out := request.settings.out) and search.known.resolve() == (out / stored.KNOWN).resolve():
        raise UsageError(f"the search would add its new findings to {search.known}: give --known a copy of it")


def _diagnostics(found: Fuzzing, focus: Focus) -> Iterator[Diagnostic]:
    for backend in found.backends:
        if count := sum(backend.label in one.cause.backends for one in found.failing):
            yield Finding.NEW_FAULTS.of(backend.label, count=count)
    if idle := [backend.label for backend in found.backends if not backend.compared]:
        yield Undecided.NEVER_COMPARED.of(*idle)
    elif names := sorted(name for name in focus.asked_for if not found.operators[name].compared):
        yield Undecided.OPERATORS_NOT_COMPARED.of(names=names)
    for backend in found.backends[1:] if found.regressions_only else found.backends:
        if graphs := [one.graph for one in found.unrepeated if one.backend == backend.label]:
            yield Undecided.UNREPEATED.of(backend.label, graphs=graphs[:5])
    if focus.left_out:
        yield Note.NOT_GENERATED.of(names=[*focus.left_out])


class _Saver:
    """Saves now and then, so that even a search that is killed can be resumed."""

    def __init__(self, ledger: Ledger, folder: stored.SearchFolder) -> None:
        self._ledger, self._folder, self._saved_at = ledger, folder, time.monotonic()

    def tick(self, update: Update) -> None:
        found = self._ledger.found
        update(f"{found.graphs:,} graphs, {len(found.findings)} findings", self._ledger.progress)
        if time.monotonic() - self._saved_at > _SAVE_EVERY_S and found.graphs:
            self.save()

    def save(self) -> None:
        with self._ledger.lock:
            found = self._ledger.found.model_copy(deep=True)
            files = dict(self._ledger.unsaved)
        self._folder.save(found, files)
        with self._ledger.lock:
            for name in files:
                del self._ledger.unsaved[name]
        self._saved_at = time.monotonic()


def _explore(search: Search, plan: Plan, ledger: Ledger, services: ServicePool, saver: _Saver) -> None:
    services.build([] if search.scheduler else plan.spec.backends)
    with services.progress.step("Running random graphs") as update:
        tick = functools.partial(saver.tick, update)
        if search.scheduler:
            from lockstep._workflows.fuzz.fleet import explore_on_fleet

            explore_on_fleet(search.scheduler, plan, ledger, services.progress, tick)
        else:
            explore_here(plan, services, ledger, tick)
    saver.save()


def fuzz(search: Search, request: Request, progress: Progress) -> tuple[Fuzzing, Path]:
    """Returns the result, and the folder that holds it."""
    _check(search, request)
    known = stored.read_known(search.known) if search.known else []
    plan = make_plan(request, search.like, search.operators, progress, rewrites=search.rewrites)
    services = ServicePool(plan.settings, progress)
    if not search.scheduler:
        services.are_built(plan.spec.backends)  # A version that does not exist should not wait for the others to build.
    folder = stored.SearchFolder(output_folder(plan.settings.out), is_resumed=search.resume)
    folder.check(rewrites_drafts=search.bisect)
    found = _new(plan, known)
    if search.resume and (folder.so_far / stored.RESULT).exists():
        found = _resumed(folder.so_far, found)
    found.exit_code = NO_RESULT
    found.regressions_only = search.regressions
    max_time_s = search.max_time_s or (math.inf if search.graphs else _DEFAULT_TIME_S)
    ledger = Ledger(found, max_time_s, search.graphs or math.inf)
    saver = _Saver(ledger, folder)
    try:
        _explore(search, plan, ledger, services, saver)
        if search.bisect:
            add(found, *find_origins(found.findings, folder.so_far / stored.FINDINGS, plan, services))
    except BaseException as error:
        found.exit_code = exit_code_of(error)
        if found.graphs:
            saver.save()
            error.add_note(f"The results so far are in {folder.so_far}. To go on, add --resume --out {folder.path}")
        elif not any(folder.path.iterdir()):
            folder.path.rmdir()
        raise
    add(found, *_diagnostics(found, plan.focus))
    found.exit_code = judge(found.diagnostics).exit_code
    folder.finish(found)
    return found, folder.path
