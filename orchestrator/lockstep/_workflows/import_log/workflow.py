"""Turns a board's timing log into a report."""

from pathlib import Path

from lockstep._base.diagnostics import Note
from lockstep._config.specs import CaseSpec, Request
from lockstep._output.reports import RunFolder, reporting
from lockstep._render.sentences import add
from lockstep._schema.outcome import case_code
from lockstep._schema.report import Case, Host
from lockstep._workflows.import_log.reading import read_board_log


def import_log(path: Path, latency_key: str | None, name: str, label: str, request: Request) -> RunFolder:
    result = read_board_log(path, latency_key, label, request.applied_to(CaseSpec()).inputs.encoding)
    case = Case(name=name, verdict="unchecked", summary="a log holds no outputs to check", results=[result])
    add(case, Note.NOTHING_TO_COMPARE.of())
    with reporting(request.settings.out) as folder:
        report = folder.report
        # The host is not this machine, or `compare` would take a run here for one on the same CPU.
        report.host, report.cases, report.exit_code = Host(cpu="the board that wrote the log"), [case], case_code(case)
    return folder
