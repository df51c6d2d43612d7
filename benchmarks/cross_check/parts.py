"""Holds the benchmark's three parts: planted bugs, right engines on the same models, and on random graphs."""

import contextlib
import functools
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from bugs import planted
from joining import Outcome, run_joined
from judging import QUIET, SETTINGS, Judges
from random_graphs import is_float16, random_graph
from results import DEFAULT, Result

from lockstep._base.errors import BackendFailure
from lockstep._engines.backends import Backend, parse_backends
from lockstep._runner.backend_run import BackendRun
from lockstep._runtime.client import Client
from lockstep._runtime.pool import ServicePool
from lockstep._workload.workload import Workload
from models import Subject


def planted_bugs(judges: Judges, subject: Subject, per_kind: int, folder: Path) -> Iterator[Result]:
    """Runs each bug as a case of its own. Only the models of bugs that the default check misses are kept."""
    # A backend keeps its service from case to case only if its text stays the same.
    path = folder / "bug.onnx"
    for number, bug in enumerate(planted(onnx.load(subject.path), subject.name, per_kind)):
        onnx.save(bug.model, path)
        [result] = judges.judge("bugs", subject, [f"bug=onnxruntime:model={path}"])
        command = ""
        if not (result.is_identical or result.mismatches.get(DEFAULT)):
            kept = shutil.move(path, subject.path.with_name(f"bug-{number}-{bug.kind.replace(' ', '-')}.onnx"))
            command = result.command.replace(str(path), str(kept))
        path.unlink(missing_ok=True)
        yield replace(result, kind=bug.kind, bug=bug.description, command=command)


def _saved_graph(seed: int, folder: Path) -> Subject:
    onnx.save(random_graph(seed), path := folder / f"{seed}.onnx")
    return Subject(f"seed {seed}", "float16" if is_float16(seed) else "float32", path)


def _finished(
    outcomes: Sequence[tuple[Backend, Client | BackendFailure, Sequence[Outcome]]], index: int, workload: Workload
) -> list[BackendRun]:
    runs = []
    for backend, client, by_graph in outcomes:
        outcome = by_graph[index]
        runs.append(BackendRun(backend, "local", outcome if isinstance(outcome, BackendFailure) else client, workload))
        runs[-1].answers.add(*(outcome if isinstance(outcome, list) else []))
    return runs


def _confirmed(judges: Judges, subject: Subject, results: Mapping[str, Result]) -> Iterator[Result]:
    """Runs a graph alone where Lockstep finds a mismatch. One that shows only in the joined model still counts."""
    doubted = [label for label, one in results.items() if one.mismatches.get(DEFAULT)]
    yield from (result for label, result in results.items() if label not in doubted)
    for alone in judges.judge("random", subject, doubted) if doubted else ():
        if alone.mismatches.get(DEFAULT):
            yield alone
        else:
            joined = results[alone.kind]
            yield replace(joined, differences=[*joined.differences, "it shows only when joined with other graphs"])


def random_graphs(judges: Judges, seeds: range, engines: Sequence[str], together: int, root: Path) -> Iterator[Result]:
    """The engines run up to `together` graphs as one model. The reference and the checks take one graph at a time."""
    (folder := root / "graphs").mkdir(exist_ok=True)
    subjects, backends = [_saved_graph(seed, folder) for seed in seeds], parse_backends(engines)
    if together == 1:
        yield from (result for subject in subjects for result in judges.judge("random", subject, engines))
        return
    by_precision = [[one for one in subjects if one.precision == precision] for precision in ("float32", "float16")]
    # A pool stops the services that a case does not name, so these engines need a pool of their own.
    with contextlib.closing(ServicePool(SETTINGS, QUIET)) as pool:
        for group in (some[at : at + together] for some in by_precision for at in range(0, len(some), together)):
            workloads, outcomes = [judges.workload(subject, []) for subject in group], []
            for backend, client in zip(backends, pool.connect(backends), strict=True):
                by_graph: Sequence[Outcome] = (
                    run_joined(client, backend, workloads, folder / "joined.onnx")
                    if isinstance(client, Client)
                    else [client] * len(group)
                )
                outcomes.append((backend, client, by_graph))
            for index, subject in enumerate(group):
                results = judges.judge("random", subject, [], functools.partial(_finished, outcomes, index))
                yield from _confirmed(judges, subject, {result.kind: result for result in results})
