"""Makes flags out of the options that the specs declare."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from lockstep._config.specs import CaseSpec, Request, RunSettings

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]
_OPTIONS = {one.key: one for spec in (CaseSpec, RunSettings) for one in spec.options().values()}
_Command = Callable[..., int]


def panel_flag(panel: str | None, help_text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel=panel, show_default=False, **settings)


def _parameter(key: str) -> inspect.Parameter:
    one = _OPTIONS[key]
    kind, flag = one.parser.flag_type, panel_flag(one.panel, one.help, *one.flags, metavar=one.metavar)
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, flag])


def _keys_for(command: str) -> list[str]:
    return [key for key, one in _OPTIONS.items() if command == "suite" or one.command in (None, command)]


def with_options(*keys: str) -> Callable[[_Command], _Command]:
    """Gives a command the flags of these options, by default of all, and hands them over as its argument `request`.

    An argument of the command's own takes the place of the option of that name.
    """

    def decorate(command: _Command) -> _Command:
        own = {name: one for name, one in inspect.signature(command).parameters.items() if name != "request"}
        shared = [key for key in keys or _keys_for(command.__name__) if key not in own]
        parameters = [*(one.replace(kind=one.KEYWORD_ONLY) for one in own.values()), *map(_parameter, shared)]

        @functools.wraps(command)
        def wrapper(**arguments: Any) -> int:
            return command(request=Request({key: arguments.pop(key) for key in shared}), **arguments)

        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate
