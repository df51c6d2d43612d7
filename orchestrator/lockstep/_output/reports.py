"""A run's output folder: its report, what is saved on the way, and where an unfinished report goes."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from lockstep._errors import NO_RESULT, UsageError, describe, exit_code_of
from lockstep._output.folders import Staging, check_files, make_folder
from lockstep._report.files import json_text, new_report, read_report, report_json
from lockstep._report.html import to_html
from lockstep._report.schema import FORMAT, Case

RESULTS = Path("lockstep-results")
UNFINISHED = "unfinished"
_KIND = "run"
_JOURNAL = "cases.jsonl"
# report.json is written again when its cases have grown by this factor, so all writes add up to a few times its size.
_GROWTH = 1.5


def output_folder(given: Path | None) -> Path:
    return make_folder(given or RESULTS / datetime.now().strftime(f"%Y%m%d-%H%M%S-{os.getpid()}"), "--out")


def _journal_cases(path: Path) -> Iterator[Case]:
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # the run was killed as it wrote this line
            if (entry := json.loads(line))["format"] == FORMAT:
                yield Case.model_validate(entry["case"])


def stored_cases(folder: Path) -> Iterator[tuple[Case, Path]]:
    """Yields every case that earlier runs have left, the latest last, with the folder of its saved outputs."""
    for place in (folder, folder / UNFINISHED):
        if (place / "report.json").exists():
            yield from ((case, place) for case in read_report(place).cases)
    for path in sorted(folder.glob(f".lockstep-{_KIND}-*/{_JOURNAL}"), key=lambda path: path.stat().st_mtime):
        for case in _journal_cases(path):
            names = [result.outputs_file for result in case.results if result.outputs_file]
            is_staged = any((path.parent / "files" / name).exists() for name in names)
            yield case, path.parent / "files" if is_staged else folder


class RunFolder:
    """Holds a run's report and its other files until they are whole."""

    def __init__(self, path: Path, *, is_resumed: bool) -> None:
        self.path, self.report = path, new_report()
        # Subfolders that this run replaces as a whole.
        self.parts: list[str] = []
        has_report = (path / "report.json").exists()
        # A resumed run carries the earlier report on, whatever has been done to it.
        self._accepted = ["report.json"] if is_resumed and has_report else []
        self._keeps_earlier = has_report
        self.staging = Staging(path, _KIND)
        self._journal_bytes, self._next_snapshot_bytes = 0, 0.0

    def check(self) -> None:
        """Raises UsageError if the report would replace a file of the user's."""
        check_files(self.path, [name for name in ("report.json", "report.html") if name not in self._accepted])

    def take_outputs(self, case: Case, source: Path) -> None:
        """Copies in the saved outputs of a case that is kept from an earlier run."""
        for name in (result.outputs_file for result in case.results if result.outputs_file):
            if source != self.path and (source / name).is_file():
                (self.staging.files / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(source / name, self.staging.files / name)

    def save_progress(self, finished: Case | None = None) -> None:
        """Saves what a killed run is to leave. A disk that is full now may have room at the end."""
        with contextlib.suppress(OSError, UsageError):
            if finished:
                with (self.staging.path / _JOURNAL).open("a", encoding="utf-8") as journal:
                    self._journal_bytes += journal.write(f'{{"format": {FORMAT}, "case": {json_text(finished)}}}\n')
            if not self._keeps_earlier and self._journal_bytes >= self._next_snapshot_bytes:
                self._next_snapshot_bytes = _GROWTH * self._journal_bytes + 1
                ending = {"error": "it was killed, or is still going on", "exit_code": NO_RESULT}
                self.staging.write("report.json", report_json(self.report.model_copy(update=ending)))
                self.staging.publish(accepted=self._accepted)

    def _stage_report(self) -> None:
        self.staging.write("report.json", report_json(self.report))
        self.staging.write("report.html", to_html(self.report))

    def finish(self) -> None:
        self._stage_report()
        try:
            self.staging.publish([*self.parts, UNFINISHED], accepted=self._accepted)
        except UsageError as error:
            raise UsageError(f"{error}. The new result is in {self.staging.set_aside()}") from error
        self.staging.remove_abandoned()

    def finish_early(self, error: BaseException) -> None:
        """Writes what there is, but never in place of an earlier report."""
        self.report.exit_code, self.report.error = exit_code_of(error), describe(error)
        has_results = any(case.results for case in self.report.cases)
        if not has_results and (self._keeps_earlier or isinstance(error, UsageError)):
            return
        for part in self.parts:
            shutil.rmtree(self.staging.files / part, ignore_errors=True)
        self._stage_report()
        self.staging.publish(into=UNFINISHED if self._keeps_earlier else "", accepted=self._accepted)
        if self._keeps_earlier:
            error.add_note(f"The earlier report is kept, and this run's is in {self.path / UNFINISHED}.")

    @property
    def has_progress(self) -> bool:
        return bool(self._journal_bytes)


@contextlib.contextmanager
def reporting(
    given: Path | None, other_files: Sequence[str] = (), *, is_resumed: bool = False, is_checked_later: bool = False
) -> Iterator[RunFolder]:
    """Yields a run's folder, and writes its report however the run ends."""
    is_new, path = not (given and given.exists()), output_folder(given)
    check_files(path, other_files)
    folder, is_written = RunFolder(path, is_resumed=is_resumed), False
    try:
        try:
            if not is_checked_later:
                folder.check()
            yield folder
        except BaseException as error:
            try:
                folder.finish_early(error)
                is_written = True
            except UsageError as second:
                error.add_note(f"There is no report of this run: {second}")
            raise
        folder.finish()
        is_written = True
    finally:
        # Without a report, the journal is all that --resume has.
        folder.staging.close(keep=folder.has_progress and not is_written)
        if is_new and not any(path.iterdir()):
            path.rmdir()
