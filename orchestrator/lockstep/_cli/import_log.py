"""`lockstep import-log`."""

import sys
from pathlib import Path

from rich.console import Console

from lockstep._base.errors import OK
from lockstep._base.text_files import check_encoding
from lockstep._cli.flags import RunFlags
from lockstep._output.reports import reporting
from lockstep._render.terminal import Terminal
from lockstep._schema.files import report_json
from lockstep._schema.report import Case, Host
from lockstep._workflows.import_log.reading import read_board_log


def import_log(path: Path, latency_key: str | None, name: str, label: str, flags: RunFlags) -> int:
    check_encoding(flags.encoding or "utf-8")
    result = read_board_log(path, latency_key, label, flags.encoding)
    case = Case(name=name, verdict="unchecked", summary="a log holds no outputs to check", results=[result])
    with reporting(flags.out) as folder:
        report = folder.report
        # Not this machine, or `compare` would take a run here for one on the same CPU.
        report.host, report.cases, report.exit_code = Host(cpu="the board that wrote the log"), [case], OK
    terminal = Terminal(Console(highlight=False, quiet=flags.json))
    terminal.show_case(case)
    terminal.show_end(report, f"{folder.path / 'report.json'}, with report.html beside it")
    if flags.json:
        sys.stdout.write(report_json(report))
    return OK
