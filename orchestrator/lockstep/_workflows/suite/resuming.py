"""Decides which cases of an earlier report `suite --resume` can keep."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lockstep import __version__
from lockstep._base.cache import fingerprint
from lockstep._base.diagnostics import Undecided, of_kind
from lockstep._base.errors import UsageError
from lockstep._config.case_names import name_with_file
from lockstep._config.specs import CaseSpec
from lockstep._engines.backends import default_backends
from lockstep._models.case_files import CaseFiles, with_paths_moved
from lockstep._output.reports import RESULTS, stored_cases
from lockstep._schema.files import read_report
from lockstep._schema.report import Case


def case_key(spec: CaseSpec, files: CaseFiles, settings: object) -> str:
    """Hashes all that the case's result depends on, but not where its files lie."""
    # Tuning adds to its records as it runs.
    backends = tuple(replace(one, records=None) if one.trials else one for one in spec.backends)
    # A factory's name gains its file's where another case would have the same.
    spec = spec.updated(backends=backends, name=name_with_file(spec.name, spec.model.source))
    placeless = with_paths_moved(spec, lambda path: Path(path.name))
    engines = [
        (one.label, one.engine.name if one.engine else one.text, one.version, one.options, one.image, one.recorded)
        for one in backends
    ]
    # An engine's code may change while its version stays, as that of a plug-in does.
    code = [files.of_engine(one.engine) for one in backends or default_backends(spec.timing.device) if one.engine]
    found = files.of(spec)
    root = os.path.commonpath([path.parent for path in found] or [Path("/")])
    hashes = [(path.relative_to(root), sha256) for path, sha256 in found.items()]
    return fingerprint(__version__, repr(placeless.updated(backends=())), engines, code, hashes, settings)


def latest_folder(specs: Sequence[CaseSpec], keys: Mapping[str, str]) -> Path | None:
    """Returns the last run of the same cases that was given no --out and has something to keep."""
    names = {name_with_file(spec.name, spec.model.source) for spec in specs}
    for path in sorted(RESULTS.glob("*/report.json"), reverse=True):
        with contextlib.suppress(UsageError):
            found = {case.key for case, _ in stored_cases(path.parent)}
            stored_names = {name_with_file(case.name, case.model) for case in read_report(path).cases}
            if stored_names == names and found.intersection(keys.values()):
                return path.parent
    return None


def is_reusable(case: Case) -> bool:
    """Says whether a case can be kept. A refusal will repeat, but any other failure may have been the machine's."""
    missing = {label for one in of_kind(case.diagnostics, Undecided.NO_RESULT) for label in one.backends}
    may_pass = any(result.label in missing and result.status != "unsupported" for result in case.results)
    is_open = bool(
        of_kind(case.diagnostics, Undecided.OPEN_SLOWDOWN, Undecided.SLOWER_UNDER_LOAD, Undecided.OPEN_COST_RISE)
    )
    return bool(case.results) and not (case.error or may_pass or is_open)


def _has_its_outputs(case: Case, folder: Path) -> bool:
    return all((folder / result.outputs_file).is_file() for result in case.results if result.outputs_file)


def kept_cases(folder: Path) -> dict[str, tuple[Case, Path]]:
    """Returns the reusable cases of earlier runs by key, each with the folder of its saved outputs."""
    whole = ((case, source) for case, source in stored_cases(folder) if _has_its_outputs(case, source))
    return {case.key: (case, source) for case, source in whole if case.key and is_reusable(case)}


def finished_cases(folder: Path, keys: Mapping[str, str]) -> dict[str, tuple[Case, Path]]:
    """Returns the reusable cases that have these keys, by their names."""
    kept = kept_cases(folder)
    return {
        name: (kept[key][0].model_copy(update={"name": name}), kept[key][1])
        for name, key in keys.items()
        if key in kept
    }
