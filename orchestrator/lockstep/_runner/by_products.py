"""Has a backend that has been timed give its export, its profile and the files that its options write."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep._base.diagnostics import Caution, Diagnostic, Finding, Kind, Note
from lockstep._base.errors import BackendFailure
from lockstep._output.exports import save_export, save_written
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.exporting import Exporter
from lockstep._schema.measurements import OperatorTime, Round
from lockstep._stats.intervals import round_ms
from lockstep._workload.trials import Trials
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors

_PROFILE_MS = 1000
_MOST_PROFILED_RUNS = 20


@dataclass
class ByProducts:
    """A failure to give one is said in `notes`, and does not end the backend."""

    run: BackendRun
    export_folder: Path | None = None
    outputs_file: str | None = None
    operators: list[OperatorTime] = field(default_factory=list)
    notes: list[Diagnostic] = field(default_factory=list)

    @contextlib.contextmanager
    def _noting_failure(self, kind: Kind, **facts: Any) -> Iterator[None]:
        try:
            yield
        except BackendFailure as failure:
            self.notes.append(kind.of(message=failure.message, **facts))

    def export(
        self, folder: Path, inputs: Tensors | None, workload: Workload | None = None, trials: Trials | None = None
    ) -> list[Diagnostic]:
        """Saves what was timed, with `inputs` to try it on. Returns the finding if that failed.

        With `trials`, the export also takes the other sizes of `workload`, where it can.
        """
        session = self.run.session
        if not (session and (self.run.is_running or session.prepared.cannot_run)):
            return []
        with self._noting_failure(Note.EXPORT_FAILED, what="export"):
            exporter = Exporter(self.run, workload or self.run.opener.workload, trials)
            packages = session.client.description.packages
            save_export(folder, exporter.save, exporter.try_script, packages, inputs and session.as_taken(inputs))
            for input_set, outputs in exporter.outputs.items():
                self.run.answers.add_exported(input_set, outputs)
            self.export_folder = folder
            return []
        return [Finding.NOT_EXPORTED.of(self.run.label)]

    def write_files(self) -> list[Diagnostic]:
        """Saves what the backend's options write, and returns a finding for each path that could not be written."""
        backend = self.run.backend
        if not (self.run.is_running and self.run.session and backend.engine):
            return []
        unwritten = dict(backend.writes)
        for option, path in backend.writes.items():
            with self._noting_failure(Note.EXPORT_FAILED, what=option):
                download = functools.partial(self.run.session.export, option=option)
                save_written(path, download, backend.engine.options[option].type == "output-folder")
                self.notes.append(Note.WROTE.of(option=option, path=str(unwritten.pop(option))))
        return [Finding.NOT_WRITTEN.of(backend.label, path=str(path)) for path in unwritten.values()]

    def profile(self, rounds: Sequence[Round]) -> None:
        if not (self.run.is_running and self.run.session):
            return
        call_ms = round_ms(rounds[-1]) if rounds else self.run.first_run_ms
        runs = min(max(round(_PROFILE_MS / call_ms), 1), _MOST_PROFILED_RUNS)
        with self._noting_failure(Caution.NO_PROFILE):
            found = sorted(self.run.session.profile(runs), key=lambda operator: -operator.ms)
            self.operators = [OperatorTime(name=x.name, kind=x.kind, calls=x.calls, ms=x.ms) for x in found]
            if not found:
                self.notes.append(Caution.NO_PROFILE.of(message="the engine gave no time for any operator"))
