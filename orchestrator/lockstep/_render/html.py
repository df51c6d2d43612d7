"""Renders a report, a history or the result of fuzzing as one page that needs no network and runs no script."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import jinja2

from lockstep import __version__
from lockstep._base.cache import cache_root
from lockstep._base.text import printable, shape_text
from lockstep._render import (
    briefing,
    charts,
    conclusion,
    costs,
    fuzzing,
    headlines,
    history,
    layers,
    overview,
    plots,
    ratios,
    remarks,
    scenarios,
    stages,
    times,
    wording,
)
from lockstep._render.error_plot import ErrorPlot
from lockstep._schema import outcome
from lockstep._schema.fuzzing import Fuzzing
from lockstep._schema.history import History
from lockstep._schema.outputs import Pair
from lockstep._schema.report import Case, Report

_COLOURS = ("#2f6fdf", "#e07b1a", "#1a9e77", "#a04fc4", "#c9475f", "#1a9fb8", "#8a7a1c", "#6b7685")


def _pairs(case: Case) -> dict[tuple[str, str], Pair]:
    return {labels: pair for pair in case.agreement for labels in (pair.labels, pair.labels[::-1])}


def _shown(value: object) -> object:
    if value is None:
        return ""
    return printable(value) if type(value) is str else value


def _compiled_templates() -> jinja2.BytecodeCache | None:
    """Returns a cache for the templates, since compiling them takes ten times as long as filling them in."""
    folder = cache_root() / "templates" / f"{__version__}-{jinja2.__version__}"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return jinja2.FileSystemBytecodeCache(str(folder)) if os.access(folder, os.W_OK) else None


def _templates(labels: Iterable[str]) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        bytecode_cache=_compiled_templates(),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(
        briefing=briefing,
        times=times,
        charts=charts,
        conclusion=conclusion,
        costs=costs,
        layers=layers,
        overview=overview,
        plots=plots,
        ratios=ratios,
        remarks=remarks,
        scenarios=scenarios,
        error_plot=ErrorPlot,
        outcome=outcome,
        headlines=headlines,
        stages=stages,
        wording=wording,
        pairs_of=_pairs,
        shape_text=shape_text,
        colours={label: _COLOURS[index % len(_COLOURS)] for index, label in enumerate(labels)},
    )
    return templates


def to_html(report: Report) -> str:
    return _templates(overview.labels(report)).get_template("report.html.jinja").render(report=report)


def to_notebook(report: Report) -> str:
    """Returns the conclusion and the main tables with no styles of their own, which would leak into the notebook."""
    return _templates(overview.labels(report)).get_template("notebook.html.jinja").render(report=report)


def history_page(found: History) -> str:
    templates = _templates(dict.fromkeys(one.label for one in found.all_series))
    return templates.get_template("history.html.jinja").render(history=found, words=history)


def fuzzing_page(found: Fuzzing) -> str:
    return _templates([]).get_template("fuzzing.html.jinja").render(found=found, words=fuzzing)
