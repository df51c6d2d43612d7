"""Implements --against, which adds each of an earlier report's backends as the baseline of its successor."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lockstep._base.errors import UsageError, choices
from lockstep._config.specs import CaseSpec
from lockstep._engines.backends import Backend, Recorded, parse_backend, parse_backends
from lockstep._engines.wheels import kept_copy
from lockstep._schema.files import read_report
from lockstep._schema.renamed_engines import rename_engines
from lockstep._schema.report import Case, Result


def _engine_of(backend: Backend) -> str:
    return backend.engine.name if backend.engine else ""


def _predecessor(backend: Backend, backends: Sequence[Backend], results: Sequence[Result]) -> Result | None:
    """Matches by label, or else by engine where that leaves no choice."""
    by_label = {result.label: result for result in results}
    if backend.label in by_label:
        return by_label[backend.label]
    left = [x for x in results if x.engine == _engine_of(backend) and all(x.label != one.label for one in backends)]
    alike = [one for one in left if one.backend.partition(":")[2] == backend.text.partition(":")[2]]
    return next((some[0] for some in (alike, left) if len(some) == 1), None)


def _pinned_text(result: Result) -> str:
    """Spells a stored backend so that it names the very build that ran."""
    if result.launcher == "remote" or not result.engine:
        raise UsageError(f"{result.label} was a running service, which cannot be set up again")
    options = result.backend.partition(":")[2]
    wheel = re.fullmatch(r"wheel (.+), sha256 (\w+)", result.build or "")
    if wheel and (copy := kept_copy(wheel[2], wheel[1])):
        options = re.sub(r"((?:^|,)wheel=)('[^']*'|[^,]+)", lambda found: f"{found[1]}'{copy}'", options)
    version = "" if result.build else f"@{result.version}"
    return f"{result.engine}{version}{':' if options else ''}{options}"


def _set_up_again(result: Result, case: Case, successor: Backend, taken: Sequence[str]) -> Backend:
    text = _pinned_text(result)
    has_same_options = result.backend.partition(":")[2] == successor.text.partition(":")[2]
    # A suite's paths start from its own folder, which the successor has found already.
    if has_same_options and not result.build and _engine_of(successor) == result.engine:
        old = replace(successor, text=text, version=result.version or "")
    else:
        old = parse_backend(text)
    wheel = old.wheel or old.adapter_wheel
    if wheel and wheel.sha256 not in (result.build or ""):
        raise UsageError(f"{wheel.path} has changed since {result.label} ran, and the cache has no copy of the old one")
    label = f"old-{re.sub('[=:,]+', '-', successor.label)}"
    while label in taken:
        label += "'"
    options = {name: value for name, value in old.without_tuning().options.items() if name not in old.writes}
    recorded = Recorded(result.packages, result.image_id, result.code_sha256, result.model_sha256, case.model_commit)
    return replace(old, label=label, options=options, writes={}, recorded=recorded)


def _with_baselines(spec: CaseSpec, case: Case) -> CaseSpec:
    results = [result for result in case.results if result.status == "ok" and not result.is_baseline]
    spelt = (x.backend if x.label.partition("#")[0] == x.backend else f"{x.label}={x.backend}" for x in results)
    backends = spec.backends or parse_backends(spelt)
    olds: dict[str, Backend] = {}
    for backend in backends:
        if result := _predecessor(backend, backends, results):
            taken = [one.label for one in (*backends, *olds.values())]
            olds[backend.label] = _set_up_again(result, case, backend, taken)
    if not olds:
        ran = ", ".join(result.label for result in results) or "none"
        raise UsageError(f"no backend has a baseline, since those that ran are: {ran}. Give yours one of their labels")
    baselines = {label: old.label for label, old in olds.items()}
    return spec.updated(backends=(*backends, *olds.values()), baselines=baselines)


def with_baselines(specs: Sequence[CaseSpec], path: Path | None) -> list[CaseSpec]:
    """Joins cases by name, but a single case always with a single one."""
    if not path:
        return [*specs]
    cases = read_report(path).cases
    rename_engines(cases)
    by_name = {specs[0].name: cases[0]} if len(specs) == len(cases) == 1 else {case.name: case for case in cases}
    found = []
    for spec in specs:
        try:
            if spec.name not in by_name:
                raise UsageError(f"the report has no such case: {choices(spec.name, by_name)}")
            found.append(_with_baselines(spec, by_name[spec.name]))
        except UsageError as error:
            raise UsageError(f"--against {path}: case {spec.name!r}: {error}") from None
    return found
