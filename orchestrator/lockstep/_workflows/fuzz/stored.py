"""Reads and writes a search's files."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from lockstep._base.errors import UsageError
from lockstep._base.text_files import read_text
from lockstep._output.folders import Staging, check_files, files_below, writing
from lockstep._output.reports import UNFINISHED
from lockstep._render.fuzzing import bug_report
from lockstep._render.html import fuzzing_page
from lockstep._schema.files import report_json
from lockstep._schema.fuzzing import FORMAT, Cause, Fuzzing, KnownFindings
from lockstep_proto._blobs import inside

RESULT, PAGE, KNOWN, FINDINGS = "fuzz.json", "fuzz.html", "known.json", "findings"
_DRAFT = "bug-report.md"
_REPRODUCER = (_DRAFT, "repro.py", "model.onnx", "inputs.npz", "versions.txt")
# These are the files of findings, by the id of each and then by their names.
Reproducers = Mapping[str, Mapping[str, bytes]]
_Stored = TypeVar("_Stored", bound=BaseModel)


def _read(path: Path, kind: type[_Stored], what: str) -> _Stored:
    try:
        table = json.loads(read_text(path, what))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON, or is truncated: {error}") from error
    if isinstance(table, dict) and isinstance(table.get("format"), int) and table["format"] != FORMAT:
        raise UsageError(f"{path} has format {table['format']!r}, and this Lockstep reads {FORMAT}: upgrade Lockstep")
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the whole"
        raise UsageError(f"{path} does not hold {what}: {place}: {first['msg'].lower()}") from error


def read_known(path: Path) -> list[Cause]:
    return _read(path, KnownFindings, "the known findings").known


def read_fuzzing(path: Path) -> Fuzzing:
    return _read(path, Fuzzing, "the result of a search")


class SearchFolder:
    """An earlier result stays until the new one is complete, which is kept in a subfolder meanwhile."""

    def __init__(self, path: Path, *, is_resumed: bool) -> None:
        self.path = path
        is_beside_another = (path / UNFINISHED / RESULT).exists() if is_resumed else (path / RESULT).exists()
        self._into = UNFINISHED if is_beside_another else ""
        self.so_far = path / self._into

    def check(self, *, rewrites_drafts: bool) -> None:
        """Raises UsageError if the search would replace a file of the user's."""
        names = _REPRODUCER if self._into else [_DRAFT] * rewrites_drafts
        earlier = (path for name in names for path in self.path.glob(f"{FINDINGS}/*/{name}"))
        check_files(self.path, [RESULT, PAGE, KNOWN, *(str(path.relative_to(self.path)) for path in earlier)])

    def save(self, found: Fuzzing, new: Reproducers) -> None:
        """Writes the result so far, with the reproducers that are new."""
        self._publish(found, new, self._into)

    def finish(self, found: Fuzzing) -> None:
        """Gives the result its place. The drafts of the bug reports now name the releases, if those are known."""
        files: dict[str, Mapping[str, bytes]] = {one.id: {} for one in found.findings if one.origin}
        for finding in found.findings if self._into else ():
            folder = self.so_far / FINDINGS / finding.id
            files[finding.id] = {str(path.relative_to(folder)): path.read_bytes() for path in files_below(folder)}
        self._publish(found, files, "", [FINDINGS, UNFINISHED] if self._into else [])

    def _publish(self, found: Fuzzing, reproducers: Reproducers, into: str, replaced: Sequence[str] = ()) -> None:
        with writing(self.path), contextlib.closing(Staging(self.path)) as staging:
            staging.remove_abandoned()
            for finding in (one for one in found.findings if one.id in reproducers):
                for name, data in {**reproducers[finding.id], _DRAFT: bug_report(found, finding).encode()}.items():
                    (path := inside(staging.files / FINDINGS / finding.id, name)).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    path.write_bytes(data)
            staging.write(RESULT, report_json(found))
            staging.write(PAGE, fuzzing_page(found))
            unrepeated = {(one.backend, one.kind): one.cause for one in found.unrepeated}.values()
            causes = sorted(
                [*found.causes, *unrepeated], key=lambda one: (one.backends, one.kind, one.operators, one.conditions)
            )
            staging.write(KNOWN, report_json(KnownFindings(known=causes)))
            # A finding goes when a more general one covers it.
            ids = {finding.id for finding in found.findings}
            covered = [f"{FINDINGS}/{one.name}" for one in self.path.glob(f"{FINDINGS}/*/") if one.name not in ids]
            staging.publish([] if into else [*covered, *replaced], into=into)
