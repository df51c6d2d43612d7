"""Declares the commands that read logs, reports and tuning records."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from lockstep._cli.flags import JsonFlag, with_options
from lockstep._config.specs import Request


@with_options("encoding", "out")
def import_log(
    file: Annotated[Path, Argument(metavar="FILE", help="A board's timing log.")],
    request: Request,
    latency_key: Annotated[
        str | None, Option(metavar="KEY[.KEY]", help="The summary's figure to take as latency.")
    ] = None,
    name: Annotated[str, Option(help="The case's name. compare joins on it.")] = "board log",
    label: Annotated[str, Option(help="The backend's label. compare joins on it too.")] = "board",
    json: JsonFlag = False,
) -> int:
    """Turn a board's timing log into a report that `compare` takes."""
    from lockstep._cli.printing import Printer
    from lockstep._workflows.import_log.workflow import import_log

    folder = import_log(file, latency_key, name, label, request)
    printer = Printer(as_json=json, verbose=True)
    printer.terminal.show_case(folder.report.cases[0])
    printer.json(folder.report)
    return printer.end(folder)


def compare(
    old: Annotated[Path, Argument(metavar="OLD", help="A report.json, or its folder.")],
    new: Annotated[Path, Argument(metavar="NEW", help="A later one.")],
    strict: Annotated[bool, Option("--strict", help="Exit 1 on any warning, such as unclear speed.")] = False,
    max_slowdown: Annotated[
        float | None, Option(metavar="PERCENT", help="What is acceptable. Default: no clear slowdown is.")
    ] = None,
    max_memory_rise: Annotated[
        float | None, Option(metavar="PERCENT", help="Exit 1 if a peak memory is higher by more.")
    ] = None,
    max_load_rise: Annotated[
        float | None, Option(metavar="PERCENT", help="Exit 1 if a cold compile and first call take longer by more.")
    ] = None,
    tolerance: Annotated[
        list[str] | None, Option(metavar="[OUTPUT=]X", help="The largest rel_rms that agrees. Default: the runs' own.")
    ] = None,
    json: JsonFlag = False,
) -> int:
    """Compare two stored reports. Exit 1 on a regression in speed, outputs or status."""
    from lockstep._cli.printing import Printer
    from lockstep._render.comparison import show_comparison
    from lockstep._workflows.compare.reports import compare_reports, gates_of

    limits = {"max_slowdown": max_slowdown, "max_memory_rise": max_memory_rise, "max_load_rise": max_load_rise}
    gates = gates_of(Request({**limits, "tolerance": tolerance, "strict": strict}))
    printer = Printer(as_json=json)
    comparison = compare_reports(old, new, gates)
    show_comparison(comparison, printer.console)
    printer.json(comparison)
    return comparison.exit_code


def report(
    source: Annotated[Path | None, Argument(metavar="REPORT", help="A report.json, or its folder.")] = None,
    format: Annotated[
        Literal["html", "markdown", "csv", "junit", "bencher", "github-action-benchmark"] | None,
        Option(help="Default: by --out's suffix, or else markdown."),
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE|DIR", help="Default: standard output.")] = None,
    schema: Annotated[bool, Option("--schema", help="Print the JSON Schema of report.json.")] = False,
) -> int:
    """Turn a report into HTML, Markdown, CSV, JUnit XML or a dashboard's JSON."""
    from lockstep._cli.report import convert_report

    return convert_report(source, format, out, schema)


def history(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Reports, in this folder or below it.")],
    out: Annotated[Path | None, Option(metavar="FILE|DIR", help="Default: history.html in FOLDER.")] = None,
    json: JsonFlag = False,
) -> int:
    """Draw each backend's speed, memory and load time over many reports, and mark where they or the outputs changed."""
    from lockstep._cli.history import show_history

    return show_history(folder, out, as_json=json)


def records(
    files: Annotated[list[Path] | None, Argument(metavar="FILE...", help="Default: the one in the cache.")] = None,
    best: Annotated[Path | None, Option(metavar="FILE", help="Write each task's best record to this file.")] = None,
) -> int:
    """Show tuning records, merge them, and cut them down to the best for each task."""
    from lockstep._cli.records import show_records

    return show_records(files, best)
