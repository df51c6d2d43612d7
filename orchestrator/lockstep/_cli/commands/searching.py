"""Declares the commands that look for a release, a node, a layer or an operator that is at fault."""

from typing import Annotated, Literal

from typer import Option

from lockstep._cli.flags import JsonFlag, ModelArgument, with_options
from lockstep._config.specs import Request


@with_options()
def bisect(
    model: ModelArgument,
    first: Annotated[str, Option("--from", metavar="V1", help="The release or revision to compare with.")],
    last: Annotated[str, Option("--to", metavar="V2", help="A later one.")],
    request: Request,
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
    from lockstep._cli.printing import Printer
    from lockstep._render.bisection import show_bisection
    from lockstep._workflows.bisect import workflow

    found, folder = workflow.bisect(model, workflow.Search(first, last, on, pre, repo, build, resume), request)
    printer = Printer(as_json=json)
    show_bisection(found, printer.console)
    printer.path("Report", folder.path / "bisect.json")
    printer.json(found)
    return found.exit_code or 0


@with_options()
def locate(model: ModelArgument, request: Request, json: JsonFlag = False) -> int:
    """Find the nodes at which two backends part, or one fails, and write a reproducer."""
    from lockstep._cli.printing import Printer
    from lockstep._render.location import show_location
    from lockstep._workflows.locate.workflow import locate_fault

    found, folder = locate_fault(model, request)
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
