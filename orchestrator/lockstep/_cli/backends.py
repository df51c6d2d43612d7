"""Lists the engines with their options, and builds them on request."""

import json
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table

from lockstep._base.errors import NO_RESULT, OK, BackendFailure
from lockstep._base.progress import Progress
from lockstep._base.text import plain
from lockstep._engines.backends import COMMON_OPTIONS, default_backends
from lockstep._engines.discovery import engines
from lockstep._runtime.launchers.choice import choose_launcher


def _build_all(launcher_name: str | None) -> int:
    progress, code = Progress(), OK
    launcher = choose_launcher(launcher_name, progress, only_builds=True)
    for backend in default_backends():
        try:
            launcher.publish(backend, launcher.build(backend))
        except BackendFailure as failure:
            progress.say(f"{backend.label}: {failure}")
            code = NO_RESULT
    return code


def _as_json(engine: Any) -> dict[str, object]:
    options = {name: {"help": x.help, "type": x.type, "choices": x.choices} for name, x in engine.options.items()}
    return {"name": engine.name, "summary": engine.summary, "version": engine.version, "options": options}


def _show_options(console: Console, title: str, summary: str, options: Mapping[str, str]) -> None:
    console.print(plain(f"{title}:", "bold"), plain(summary))
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for name, help_text in options.items():
        table.add_row(plain(name, "cyan"), plain(help_text))
    console.print(table, "")


def list_backends(build: bool, launcher_name: str | None, as_json: bool) -> int:
    code = _build_all(launcher_name) if build else OK
    if as_json:
        print(json.dumps([*map(_as_json, engines().values())], indent=1))
        return code
    console = Console(highlight=False)
    for engine in engines().values():
        options = {name: option.help for name, option in engine.options.items()}
        _show_options(console, f"{engine.name} {engine.version}", engine.summary, options)
    _show_options(console, "Every engine", "options that take a value", COMMON_OPTIONS)
    return code
