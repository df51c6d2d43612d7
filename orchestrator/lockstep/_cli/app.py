"""Puts the commands together, in the order in which `--help` lists them."""

import sys
from typing import Annotated

import typer
from typer import Option

from lockstep import __version__
from lockstep._cli.commands import compress, machine, measuring, searching, stored
from lockstep._cli.compat.commands import LoadAndRunCommand, ProfileCommand, load_and_run, profile
from lockstep._cli.flags import with_options

app = typer.Typer(
    help="Run one model on several inference engines: do they agree, and which is faster?",
    no_args_is_help=True,
    result_callback=lambda code, **_: sys.exit(code),
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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


for _command in (measuring.run, measuring.throughput, measuring.generate, measuring.suite):
    app.command()(_command)
for _command in (searching.bisect, searching.locate, searching.layers, searching.conformance, searching.fuzz):
    app.command()(_command)
app.command()(compress.compress)
app.command("load-and-run", cls=LoadAndRunCommand)(with_options()(load_and_run))
app.command(cls=ProfileCommand)(with_options()(profile))
app.command("import-log")(stored.import_log)
for _command in (stored.compare, stored.report, stored.history, stored.records):
    app.command()(_command)
for _command in (machine.serve, machine.backends, machine.doctor, machine.clean):
    app.command()(_command)
