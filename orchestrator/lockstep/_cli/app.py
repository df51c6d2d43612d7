"""Declares the commands. Each calls a workflow and prints its result."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from lockstep import __version__
from lockstep._cli.compat.commands import LoadAndRunCommand, ProfileCommand, load_and_run, profile
from lockstep._cli.compress import compress
from lockstep._cli.flags import JsonFlag, with_options
from lockstep._config.specs import CaseSpec, Request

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
        help="ONNX, .onnxtxt, .pt2, TorchScript, .mge, a TVM .so, an export, file.py:factory, mm:CONFIG.py, "
        "hf:OWNER/NAME[@REV] or ops:NAME.",
    ),
]

_GENERATE_KEYS = (
    "backends", "prompt", "prompt_tokens", "new_tokens", "batch_size", "tokenizer", "seed", "tolerance", "strict",
    "warmup", "iterations", "max_time", "threads", "device", "max_slowdown", "launcher", "timeout", "out",
    "save_outputs", "profile",
)  # fmt: skip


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


def _run_one(model: str, request: Request, *, as_json: bool) -> int:
    from lockstep._base.progress import Progress
    from lockstep._workflows.head_start import head_start

    with head_start(model, request, Progress()) as pool:
        from lockstep._cli.printing import run_and_print
        from lockstep._workflows.run import Plan, case_for

        return run_and_print(Plan([case_for(model, request)], request.settings, pool=pool), as_json=as_json)


@app.command()
@with_options()
def run(model: ModelArgument, request: Request, json: JsonFlag = False) -> int:
    """Time one model on several backends, and cross-check their outputs."""
    return _run_one(model, request, as_json=json)


@app.command()
@with_options()
def throughput(model: ModelArgument, request: Request, json: JsonFlag = False) -> int:
    """Find the most samples a second that each backend can serve, and cross-check its outputs under load."""
    return _run_one(model, request.with_options(scenario="throughput"), as_json=json)


@app.command()
@with_options(*_GENERATE_KEYS)
def generate(
    model: Annotated[str, Argument(metavar="MODEL", help="hf:OWNER/NAME[@REV], or a folder with such a checkpoint.")],
    request: Request,
    json: JsonFlag = False,
) -> int:
    """Time a language model's greedy decoding, and cross-check the logits of every step."""
    return _run_one(model, request.with_options(scenario="generate"), as_json=json)


@app.command()
@with_options()
def suite(
    name: Annotated[str, Argument(metavar="NAME|FILE", help="ops, kernels, default, full or a TOML file.")],
    request: Request,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run the cases on this Dask cluster.")] = None,
    resume: Annotated[bool, Option("--resume", help="Keep the cases that are finished in --out.")] = False,
    json: JsonFlag = False,
) -> int:
    """Run many cases into one report. Flags override the suite's settings."""
    from lockstep._base.progress import Progress
    from lockstep._cli.printing import run_and_print
    from lockstep._workflows.suite.planning import plan_suite

    return run_and_print(plan_suite(name, request, Progress(), scheduler, resume=resume), as_json=json)


@app.command()
@with_options()
def bisect(
    model: ModelArgument,
    first: Annotated[str, Option("--from", metavar="V1", help="The release to compare with.")],
    last: Annotated[str, Option("--to", metavar="V2", help="A later release.")],
    request: Request,
    on: Annotated[Literal["outputs", "speed"], Option(help="The kind of change to look for.")] = "outputs",
    pre: Annotated[bool, Option("--pre", help="Try pre-releases too.")] = False,
    json: JsonFlag = False,
) -> int:
    """Find the first release of the -b engine in which outputs, or speed, changed."""
    from lockstep._cli.printing import Printer
    from lockstep._render.bisection import show_bisection
    from lockstep._workflows.bisect.workflow import bisect_releases

    (found, folder), printer = bisect_releases(model, first, last, on, pre, request), Printer(as_json=json)
    show_bisection(found, printer.console)
    printer.path("Report", folder.path / "bisect.json")
    printer.json(found)
    return found.exit_code or 0


@app.command()
@with_options()
def locate(model: ModelArgument, request: Request, json: JsonFlag = False) -> int:
    """Find the nodes at which two backends part, or one fails, and write a reproducer."""
    from lockstep._base.progress import Progress
    from lockstep._cli.printing import Printer
    from lockstep._render.location import show_location
    from lockstep._workflows.locate.workflow import locate_fault

    (found, folder), printer = locate_fault(model, request, Progress()), Printer(as_json=json)
    show_location(found, folder.report.cases[0], printer.console)
    if found.nodes:
        printer.path("Reproducer", folder.path / folder.parts[0])
    printer.path("Report", folder.path / "locate.json", ", with report.html beside it")
    printer.json(found)
    return folder.report.exit_code or 0


@app.command()
@with_options()
def layers(
    model: ModelArgument,
    request: Request,
    save: Annotated[
        list[str] | None,
        Option(metavar="NUMBER|NODE", help="Time only this layer, and save it in --out as a reproducer."),
    ] = None,
    json: JsonFlag = False,
) -> int:
    """Time each distinct layer of a model on two backends, to find those behind a difference in speed."""
    from lockstep._cli.layers import show_layers
    from lockstep._workflows.layers.workflow import time_layers

    return show_layers(time_layers(model, save or [], request), as_json=json)


@app.command()
@with_options("backends", "device", "launcher", "out")
def conformance(
    request: Request,
    operator: Annotated[
        list[str] | None, Option("--operator", "--op", metavar="NAME,...", help="Such as Conv. Default: all.")
    ] = None,
    regressions: Annotated[
        bool, Option("--regressions", help="Exit 1 only where a later -b does worse than its engine's first.")
    ] = False,
    threads: Annotated[int, Option(metavar="N", help="For every backend.")] = 1,
    timeout: Annotated[float, Option(metavar="SECONDS", help="A test that takes longer counts as crashed.")] = 120,
    json: JsonFlag = False,
) -> int:
    """Run ONNX's node tests, and count per operator what each backend gets right, gets wrong or refuses."""
    from lockstep._cli.printing import Printer
    from lockstep._render.conformance import show
    from lockstep._workflows.conformance.workflow import run_conformance

    request, printer = request.with_options(threads=threads, timeout=timeout), Printer(as_json=json)
    found, folder = run_conformance(request, operator or [], regressions_only=regressions)
    show(found, printer.console)
    printer.path("Report", folder / "conformance.json", ", with conformance.md beside it")
    printer.json(found)
    return found.exit_code or 0


app.command()(with_options()(compress))
app.command("load-and-run", cls=LoadAndRunCommand)(with_options()(load_and_run))
app.command(cls=ProfileCommand)(with_options()(profile))


@app.command("import-log")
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

    folder, printer = import_log(file, latency_key, name, label, request), Printer(as_json=json)
    printer.terminal.show_case(folder.report.cases[0])
    printer.json(folder.report)
    return printer.end(folder)


@app.command()
def compare(
    old: Annotated[Path, Argument(metavar="OLD", help="A report.json, or its folder.")],
    new: Annotated[Path, Argument(metavar="NEW", help="A later one.")],
    strict: Annotated[bool, Option("--strict", help="Exit 1 on any warning, such as unclear speed.")] = False,
    max_slowdown: Annotated[
        float | None, Option(metavar="PERCENT", help="What is acceptable. Default: no clear slowdown is.")
    ] = None,
    tolerance: Annotated[
        list[str] | None, Option(metavar="[OUTPUT=]X", help="The largest rel_rms that agrees. Default: the runs' own.")
    ] = None,
    json: JsonFlag = False,
) -> int:
    """Compare two stored reports. Exit 1 on a regression in speed, outputs or status."""
    from lockstep._cli.printing import Printer
    from lockstep._render.comparison import show_comparison
    from lockstep._workflows.compare.reports import Gates, compare_reports

    spec, printer = (
        Request({"max_slowdown": max_slowdown, "tolerance": tolerance}).applied_to(CaseSpec()),
        Printer(as_json=json),
    )
    comparison = compare_reports(old, new, Gates(spec.check.tolerances, spec.timing.max_slowdown, strict))
    show_comparison(comparison, printer.console)
    printer.json(comparison)
    return comparison.exit_code


@app.command()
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


@app.command()
def history(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Reports, in this folder or below it.")],
    out: Annotated[Path | None, Option(metavar="FILE|DIR", help="Default: history.html in FOLDER.")] = None,
    json: JsonFlag = False,
) -> int:
    """Draw each backend's speed over many reports, and mark where speed or outputs changed."""
    from lockstep._cli.history import show_history

    return show_history(folder, out, as_json=json)


@app.command()
def records(
    files: Annotated[list[Path] | None, Argument(metavar="FILE...", help="Default: the one in the cache.")] = None,
    best: Annotated[Path | None, Option(metavar="FILE", help="Write each task's best record to this file.")] = None,
) -> int:
    """Show tuning records, merge them, and cut them down to the best for each task."""
    from lockstep._cli.records import show_records

    return show_records(files, best)


@app.command()
@with_options("launcher")
def serve(
    backend: Annotated[str, Argument(metavar="BACKEND", help="Such as tvm or megengine:stock.")],
    request: Request,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 for any that is free.")] = 50051,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but loopback needs LOCKSTEP_TOKEN and TLS.")
    ] = "127.0.0.1",
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="The service's certificate, as PEM.")] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="Its key.")] = None,
    gpu: Annotated[bool, Option("--gpu", help="Use the environment that --device cuda needs.")] = False,
) -> int:
    """Keep one backend's service running, for `-b grpc://...` and other clients."""
    from lockstep._workflows.serve import serve_until_stopped

    return serve_until_stopped(backend, host, port, (tls_cert, tls_key), request.settings.launcher, gpu)


@app.command()
@with_options("launcher")
def backends(
    request: Request,
    build: Annotated[
        bool, Option("--build", help="Set up the default engines now, and tag the images `latest`.")
    ] = False,
    json: JsonFlag = False,
) -> int:
    """List the engines, with their versions and options."""
    from lockstep._cli.backends import list_backends

    return list_backends(build, request.settings.launcher, json)


@app.command()
def doctor() -> int:
    """Check what this machine can run, and what would spoil its timings."""
    from lockstep._cli.doctor import show_findings

    return show_findings()


@app.command()
def clean(
    everything: Annotated[
        bool, Option("--all", help="Also remove environments, images and downloaded packages.")
    ] = False,
    launcher: Annotated[
        Literal["docker", "local"] | None, Option(help="Remove only what this launcher has made.")
    ] = None,
) -> int:
    """Remove compiled code and exported models from the cache. Reports are never touched."""
    from lockstep._workflows.clean import clean_up

    print("\n".join(clean_up(everything, launcher)) or "There was nothing to remove.")
    return 0
