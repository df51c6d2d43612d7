"""Declares the commands that look for a release, a node, a layer or an operator that is at fault."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from lockstep._cli.flags import JsonFlag, ModelArgument, with_options
from lockstep._config.specs import Request

_TwoBackends = Annotated[
    list[str] | None, Option("--backend", "-b", metavar="BACKEND", help="Name two, the reference first.")
]


@with_options()
def bisect(
    model: ModelArgument,
    first: Annotated[str, Option("--from", metavar="V1", help="The release or revision to compare with.")],
    last: Annotated[str, Option("--to", metavar="V2", help="A later one.")],
    request: Request,
    backends: Annotated[
        list[str] | None,
        Option("--backend", "-b", metavar="BACKEND", help="Name one engine, with its options and no version."),
    ] = None,
    on: Annotated[
        Literal["outputs", "speed", "memory", "load"], Option(help="The kind of change to look for.")
    ] = "outputs",
    pre: Annotated[bool, Option("--pre", help="Try pre-releases too.")] = False,
    repo: Annotated[str | None, Option(metavar="PATH|URL", help="Search this git repository's commits.")] = None,
    build: Annotated[str | None, Option(metavar="COMMAND", help="Builds a wheel in a copy of --repo.")] = None,
    resume: Annotated[bool, Option("--resume", help="Keep the steps that are finished in --out.")] = False,
    json: JsonFlag = False,
) -> int:
    """Find the first release or commit of the -b engine in which outputs, speed, memory or load time changed."""
    from lockstep._base.progress import Progress
    from lockstep._cli.printing import Printer
    from lockstep._render.bisection import show_bisection
    from lockstep._workflows.bisect import workflow

    request = request.with_options(backends=backends)
    search = workflow.Search(first, last, on, pre, repo, build, resume)
    found, folder = workflow.bisect(model, search, request, Progress())
    printer = Printer(as_json=json)
    show_bisection(found, printer.console)
    printer.path("Report", folder.path / "bisect.json")
    printer.json(found)
    return found.exit_code or 0


@with_options()
def locate(model: ModelArgument, request: Request, backends: _TwoBackends = None, json: JsonFlag = False) -> int:
    """Find the nodes at which two backends part, or one fails, and write a reproducer."""
    from lockstep._base.progress import Progress
    from lockstep._cli.printing import Printer
    from lockstep._render.location import show_location
    from lockstep._workflows.locate.workflow import locate_fault

    found, folder = locate_fault(model, request.with_options(backends=backends), Progress())
    printer = Printer(as_json=json)
    show_location(found, folder.report.cases[0], printer.console)
    if found.nodes:
        printer.path("Reproducer", folder.path / folder.parts[0])
    printer.path("Report", folder.path / "locate.json", ", with report.html beside it")
    printer.json(found)
    return folder.report.exit_code or 0


@with_options()
def layers(
    model: ModelArgument,
    request: Request,
    backends: _TwoBackends = None,
    save: Annotated[
        list[str] | None,
        Option(metavar="NUMBER|NODE", help="Time only this layer, and save it in --out as a reproducer."),
    ] = None,
    json: JsonFlag = False,
) -> int:
    """Time each distinct layer of a model on two backends, to find those behind a difference in speed."""
    from lockstep._cli.layers import show_layers
    from lockstep._workflows.layers.workflow import time_layers

    return show_layers(time_layers(model, save or [], request.with_options(backends=backends)), as_json=json)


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

    request = request.with_options(threads=threads, timeout=timeout)
    found, folder = run_conformance(request, operator or [], regressions_only=regressions)
    printer = Printer(as_json=json)
    show(found, printer.console)
    printer.path("Report", folder / "conformance.json", ", with conformance.md beside it")
    printer.json(found)
    return found.exit_code or 0


@with_options("device", "launcher", "out")
def fuzz(
    request: Request,
    backend: Annotated[
        list[str] | None,
        Option("--backend", "-b", metavar="BACKEND", help="Name two or more. Default: onnxruntime and openvino."),
    ] = None,
    max_time: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            help="It starts once the backends run, and a reduction that has begun is finished. "
            "Default: 60, or no limit with --graphs.",
        ),
    ] = None,
    graphs: Annotated[int | None, Option(metavar="N", min=1, help="Stop after this many graphs.")] = None,
    seed: Annotated[
        int, Option(metavar="N", help="The same seed gives the same graphs, with the same Lockstep, onnx and NumPy.")
    ] = 0,
    like: Annotated[str | None, Option(metavar="MODEL", help="Draw on this model's operators and their order.")] = None,
    operator: Annotated[
        list[str] | None, Option("--operator", "--op", metavar="NAME,...", help="Only these. Default: all.")
    ] = None,
    known: Annotated[Path | None, Option(metavar="FILE", help="An earlier known.json, whose findings pass.")] = None,
    regressions: Annotated[
        bool,
        Option("--regressions", help="A fault passes if the first -b has one of its kind on the same reproducer."),
    ] = False,
    bisect: Annotated[
        bool,
        Option(
            "--bisect",
            help="Find the release that brought each fault, back to the oldest -b, or else by eight releases.",
        ),
    ] = False,
    rewrites: Annotated[
        bool, Option("--rewrites", help="Give each later -b Lockstep's rewrite of the graphs. Default: no rewrites.")
    ] = False,
    resume: Annotated[
        bool,
        Option(
            "--resume", help="Go on with the search in --out, even if killed. --max-time and --graphs count both parts."
        ),
    ] = False,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the graphs on this Dask cluster, in batches of up to a minute.")
    ] = None,
    threads: Annotated[int, Option(metavar="N", help="For every backend.")] = 1,
    timeout: Annotated[float, Option(metavar="SECONDS", help="A graph that takes longer counts as a hang.")] = 30,
    json: JsonFlag = False,
) -> int:
    """Run random graphs on two or more backends, and reduce each wrong result, crash, hang or refusal."""
    from lockstep._base.progress import Progress
    from lockstep._cli.printing import Printer
    from lockstep._render.fuzzing import show
    from lockstep._workflows.fuzz import workflow

    request = request.with_options(backends=backend, seed=seed, threads=threads, timeout=timeout)
    search = workflow.Search(
        max_time, graphs, like, operator or [], known, regressions, rewrites, bisect, resume, scheduler
    )
    found, folder = workflow.fuzz(search, request, Progress())
    printer = Printer(as_json=json)
    show(found, printer.console)
    printer.path(
        "Report",
        folder / "fuzz.html",
        ", with fuzz.json" + ", known.json and findings/" * bool(found.findings) + " beside it",
    )
    printer.json(found)
    return found.exit_code or 0
