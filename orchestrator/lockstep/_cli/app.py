"""The commands and their flags."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from lockstep import __version__
from lockstep._cli.compat.commands import LoadAndRunCommand, ProfileCommand, load_and_run, profile
from lockstep._cli.compress import compress
from lockstep._cli.flags import JsonFlag, LauncherFlag, LauncherName, OutFlag, RunFlags, with_run_flags

app = typer.Typer(
    help="Run one model on several inference engines: do they agree, and which is faster?",
    no_args_is_help=True,
    result_callback=lambda code, **_: sys.exit(code),
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ModelArgument = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="ONNX, .pt2, TorchScript, .mge, a TVM .so, an export, file.py:factory, hf:OWNER/NAME[@REV] or ops:NAME.",
    ),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"lockstep {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
@with_run_flags
def run(model: ModelArgument, flags: RunFlags) -> int:
    """Time one model on several backends, and cross-check their outputs."""
    from lockstep._cli.run import case_for, run_and_report

    return run_and_report([case_for(model, flags)], flags)


@app.command()
@with_run_flags
def suite(
    name: Annotated[str, Argument(metavar="NAME|FILE", help="ops, default, full or a TOML file.")],
    flags: RunFlags,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run the cases on this Dask cluster.")] = None,
    resume: Annotated[bool, Option("--resume", help="Keep the cases that are finished in --out.")] = False,
) -> int:
    """Run many cases into one report. Flags override the suite's settings."""
    from lockstep._cli.suite import run_suite

    return run_suite(name, flags, scheduler, resume=resume)


@app.command()
@with_run_flags
def bisect(
    model: ModelArgument,
    first: Annotated[str, Option("--from", metavar="V1", help="The release to compare with.")],
    last: Annotated[str, Option("--to", metavar="V2", help="A later release.")],
    flags: RunFlags,
    on: Annotated[Literal["outputs", "speed"], Option(help="The kind of change to look for.")] = "outputs",
    pre: Annotated[bool, Option("--pre", help="Try pre-releases too.")] = False,
) -> int:
    """Find the first release of the -b engine in which outputs, or speed, changed."""
    from lockstep._cli.bisect import bisect_releases

    return bisect_releases(model, first, last, on, pre, flags)


@app.command()
@with_run_flags
def locate(model: ModelArgument, flags: RunFlags) -> int:
    """Find the nodes at which two backends part, or one fails, and write a reproducer."""
    from lockstep._cli.locate import locate_fault

    return locate_fault(model, flags)


@app.command()
def conformance(
    backend: Annotated[
        list[str] | None, Option("--backend", "-b", metavar="BACKEND", help="Default: all four.")
    ] = None,
    operator: Annotated[
        list[str] | None, Option("--operator", "--op", metavar="NAME,...", help="Such as Conv. Default: all.")
    ] = None,
    regressions: Annotated[
        bool, Option("--regressions", help="Exit 1 only where a later -b does worse than its engine's first.")
    ] = False,
    threads: Annotated[int, Option(min=1, max=4096, metavar="N", help="For every backend.")] = 1,
    device: Annotated[str, Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.")] = "cpu",
    timeout: Annotated[float, Option(metavar="SECONDS", help="A test that takes longer counts as crashed.")] = 120,
    launcher: LauncherFlag = None,
    out: OutFlag = None,
    json: JsonFlag = False,
) -> int:
    """Run ONNX's node tests, and count per operator what each backend gets right, gets wrong or refuses."""
    from lockstep._cli.conformance import run_conformance
    from lockstep._config.values import amount
    from lockstep._workflows.conformance.workflow import Conditions

    conditions = Conditions(launcher, amount("--timeout", timeout, zero_allowed=False), threads, device)
    return run_conformance(backend or [], operator or [], conditions, out, regressions_only=regressions, json=json)


app.command()(with_run_flags(compress))
app.command("load-and-run", cls=LoadAndRunCommand)(with_run_flags(load_and_run))
app.command(cls=ProfileCommand)(with_run_flags(profile))


@app.command("import-log")
def import_log(
    file: Annotated[Path, Argument(metavar="FILE", help="A board's timing log.")],
    latency_key: Annotated[
        str | None, Option(metavar="KEY[.KEY]", help="The summary's figure to take as latency.")
    ] = None,
    name: Annotated[str, Option(help="The case's name. compare joins on it.")] = "board log",
    label: Annotated[str, Option(help="The backend's label. compare joins on it too.")] = "board",
    encoding: Annotated[str | None, Option(metavar="NAME", help="Default: detected.")] = None,
    out: OutFlag = None,
    json: JsonFlag = False,
) -> int:
    """Turn a board's timing log into a report that `compare` takes."""
    from lockstep._cli.import_log import import_log

    return import_log(file, latency_key, name, label, RunFlags(encoding=encoding, out=out, json=json))


@app.command()
def compare(
    old: Annotated[Path, Argument(metavar="OLD", help="A report.json, or its folder.")],
    new: Annotated[Path, Argument(metavar="NEW", help="A later one.")],
    strict: Annotated[bool, Option("--strict", help="Exit 1 on what is unclear, too.")] = False,
    max_slowdown: Annotated[
        float | None, Option(metavar="PERCENT", help="What is acceptable. Default: no clear slowdown is.")
    ] = None,
    tolerance: Annotated[
        list[str] | None, Option(metavar="[OUTPUT=]X", help="The largest rel_rms that agrees. Default: the runs' own.")
    ] = None,
    json: JsonFlag = False,
) -> int:
    """Compare two stored reports. Exit 1 on a regression in speed, outputs or status."""
    from lockstep._cli.compare import show_comparison
    from lockstep._config.values import amount, tolerances
    from lockstep._schema.files import report_json
    from lockstep._workflows.compare.reports import Gates, compare_reports

    limit = None if max_slowdown is None else amount("--max-slowdown", max_slowdown, zero_allowed=True)
    comparison = compare_reports(old, new, Gates(tolerances(tolerance), limit, strict))
    if json:
        sys.stdout.write(report_json(comparison))
    else:
        show_comparison(comparison)
    return comparison.exit_code


@app.command()
def report(
    source: Annotated[Path | None, Argument(metavar="REPORT", help="A report.json, or its folder.")] = None,
    format: Annotated[
        Literal["html", "markdown", "csv", "junit"] | None, Option(help="Default: by --out's suffix, or else markdown.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE|DIR", help="Default: standard output.")] = None,
    schema: Annotated[bool, Option("--schema", help="Print the JSON Schema of report.json.")] = False,
) -> int:
    """Turn a report into HTML, Markdown, CSV or JUnit XML."""
    from lockstep._cli.report import convert_report

    return convert_report(source, format, out, schema)


@app.command()
def records(
    files: Annotated[list[Path] | None, Argument(metavar="FILE...", help="Default: the one in the cache.")] = None,
    best: Annotated[Path | None, Option(metavar="FILE", help="Write each task's best record to this file.")] = None,
) -> int:
    """Show tuning records, merge them, and cut them down to the best for each task."""
    from lockstep._cli.records import show_records

    return show_records(files, best)


@app.command()
def serve(
    backend: Annotated[str, Argument(metavar="BACKEND", help="Such as tvm or megengine:stock.")],
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 for any that is free.")] = 50051,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but loopback needs LOCKSTEP_TOKEN and TLS.")
    ] = "127.0.0.1",
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="The service's certificate, as PEM.")] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="Its key.")] = None,
    launcher: LauncherFlag = None,
    gpu: Annotated[bool, Option("--gpu", help="Use the environment that --device cuda needs.")] = False,
) -> int:
    """Keep one backend's service running, for `-b grpc://...` and other clients."""
    from lockstep._cli.serve import serve_until_stopped

    return serve_until_stopped(backend, host, port, (tls_cert, tls_key), launcher, gpu)


@app.command()
def backends(
    build: Annotated[bool, Option("--build", help="Set all of them up now, and tag the images `latest`.")] = False,
    launcher: LauncherFlag = None,
    json: JsonFlag = False,
) -> int:
    """List the engines, with their versions and options."""
    from lockstep._cli.backends import list_backends

    return list_backends(build, launcher, json)


@app.command()
def doctor() -> int:
    """Check what this machine can run, and what would spoil its timings."""
    from lockstep._cli.doctor import examine

    return examine()


@app.command()
def clean(
    everything: Annotated[
        bool, Option("--all", help="Also remove environments, images and downloaded packages.")
    ] = False,
    launcher: Annotated[LauncherName | None, Option(help="Remove only what this launcher has made.")] = None,
) -> int:
    """Remove compiled code and exported models from the cache. Reports are never touched."""
    from lockstep._cli.clean import clean_up

    return clean_up(everything, launcher)
