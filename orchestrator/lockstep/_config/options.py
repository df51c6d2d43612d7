"""Lets one declaration on a spec's field serve as a flag, a key of a suite file and an argument in Python."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from lockstep._base.errors import UsageError, choices


@dataclasses.dataclass(frozen=True)
class Origin:
    """Says where values were given, which decides what their paths start from and what messages call them."""

    # For a suite file, this is its folder. The files that it names must exist.
    folder: Path | None = None
    # For flags this is None. Otherwise it is put before a key's name.
    prefix: str | None = None


FLAGS = Origin()


@dataclasses.dataclass(frozen=True)
class Parser:
    """Turns a flag's text, a TOML value or a Python value into a field's value, or raises ValueError."""

    parse: Callable[[Any, Origin], Any]
    # Typer hands the flag over as this type.
    flag_type: Any = str

    def read(self, title: str, value: Any, origin: Origin = FLAGS) -> Any:
        """Parses a value, or raises UsageError with a message that starts with `title`."""
        try:
            return self.parse(value, origin)
        except (ValueError, TypeError) as error:
            raise UsageError(f"{title} {error}") from None


@dataclasses.dataclass(frozen=True)
class Option:
    parser: Parser
    help: str
    metavar: str | None = None
    # This section of --help shows it.
    panel: str | None = None
    # By default, both come from the field's name.
    key: str = ""
    flags: tuple[str, ...] = ()
    # A later value is added to an earlier one, and does not replace it.
    adds: bool = False
    # Only this command has the flag, apart from `suite`.
    command: str | None = None


def option(default: Any, parser: Parser, help_text: str, metavar: str | None = None, **more: Any) -> Any:
    """Declares a field that users can set."""
    return dataclasses.field(
        default_factory=lambda: default, metadata={Option: Option(parser, help_text, metavar, **more)}
    )


@dataclasses.dataclass(frozen=True)
class Spec:
    """A spec's fields are options, plain values or smaller specs. Each has a name that no other part uses."""

    @classmethod
    def _options(cls, panel: str | None) -> Iterator[tuple[str, Option]]:
        for field in dataclasses.fields(cls):
            if declared := field.metadata.get(Option):
                key = declared.key or field.name
                flags = declared.flags or (f"--{key.replace('_', '-')}",)
                yield field.name, dataclasses.replace(declared, key=key, flags=flags, panel=declared.panel or panel)
            elif isinstance(field.type, type) and issubclass(field.type, Spec):
                yield from field.type._options(field.metadata.get("panel", panel))

    @classmethod
    def options(cls) -> dict[str, Option]:
        """Returns the options of this spec and of its parts, keyed by the name of their field."""
        return dict(cls._options(None))

    def values(self) -> dict[str, Any]:
        """Returns the value of every field of this spec and of its parts."""
        parts = (part.values() for part in vars(self).values() if isinstance(part, Spec))
        return {**vars(self), **{name: value for part in parts for name, value in part.items()}}

    def updated(self, **changes: Any) -> Self:
        """Returns a copy with these fields changed, in whichever part each of them lies."""
        if unknown := changes.keys() - self.values().keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}")
        own = {name: changes.get(name, value) for name, value in vars(self).items()}
        for name, part in own.items():
            if isinstance(part, Spec) and (inner := changes.keys() & part.values().keys()):
                own[name] = part.updated(**{key: changes[key] for key in inner})
        return type(self)(**own)

    def with_options(self, given: Mapping[str, Any], origin: Origin = FLAGS) -> Self:
        """Returns a copy with the user's values, which are keyed as in a suite file. None means not given."""
        known, current, changes = {one.key: (name, one) for name, one in self.options().items()}, self.values(), {}
        for key, value in given.items():
            if key not in known:
                raise UsageError(f"{origin.prefix or ''}{key}: unknown key: {choices(key, known)}")
            name, one = known[key]
            if value is not None:
                parsed = one.parser.read(one.flags[0] if origin.prefix is None else origin.prefix + key, value, origin)
                if one.adds:
                    parsed = current[name] | parsed if isinstance(parsed, dict) else current[name] + parsed
                changes[name] = parsed
        return self.updated(**changes)


def part(kind: type[Spec], panel: str) -> Any:
    """Declares a field that is a smaller spec, whose options --help shows under `panel`."""
    return dataclasses.field(default_factory=kind, metadata={"panel": panel})
