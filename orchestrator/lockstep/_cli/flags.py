"""Makes flags out of the options that the specs declare."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from lockstep._config.options import Option, Spec
from lockstep._config.specs import CaseSpec, Request, RunSettings

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="ONNX, .onnxtxt, .pt2, TorchScript, .mge, a TVM .so, an export, file.py:factory, mm:CONFIG.py, "
        "hf:OWNER/NAME, hf:OWNER/NAME@REVISION or ops:NAME.",
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]
VerboseFlag = Annotated[bool, typer.Option("--verbose", "-v", help="Print every note and figure.")]
_OPTIONS = {one.key: one for spec in (CaseSpec, RunSettings) for one in spec.options().values()}
_Command = Callable[..., int]
_HANDED_OVER = ("request", "given")


def _parameter(name: str, one: Option) -> inspect.Parameter:
    flag = typer.Option(*one.flags, help=one.help, metavar=one.metavar, rich_help_panel=one.panel, show_default=False)
    kind = one.parser.flag_type
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, flag]
    )


def _keys_for(command: str) -> list[str]:
    return [key for key, one in _OPTIONS.items() if command == "suite" or one.command in (None, command)]


def with_options(*keys: str, more: Sequence[type[Spec]] = ()) -> Callable[[_Command], _Command]:
    """Gives a command the flags of these options, by default of all, and hands them over as its argument `request`.

    The flags of the specs in `more` become its argument `given`, keyed by their spelling. Those, and the command's own
    arguments, take the place of an option of the same name.
    """
    further = {one.flags[0]: one for spec in more for one in spec.options().values()}
    names = {flag: flag.lstrip("-").replace("-", "_") for flag in further}

    def decorate(command: _Command) -> _Command:
        own = {name: one for name, one in inspect.signature(command).parameters.items() if name not in _HANDED_OVER}
        shared = [
            key
            for key in keys or _keys_for(command.__name__)
            if key not in own and _OPTIONS[key].flags[0] not in further
        ]
        parameters = [one.replace(kind=one.KEYWORD_ONLY) for one in own.values()]
        parameters += [_parameter(names[flag], one) for flag, one in further.items()]
        parameters += [_parameter(key, _OPTIONS[key]) for key in shared]

        @functools.wraps(command)
        def wrapper(**arguments: Any) -> int:
            if more:
                arguments["given"] = {flag: arguments.pop(name) for flag, name in names.items()}
            return command(request=Request({key: arguments.pop(key) for key in shared}), **arguments)

        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate
