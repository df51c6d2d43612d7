"""Defines what the Python functions return: the stored records, which show themselves as the commands print them."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from lockstep._render import bisection as bisection_text
from lockstep._render import comparison as comparison_text
from lockstep._render import fuzzing as fuzzing_text
from lockstep._render import html, rows, terminal, wording
from lockstep._schema import bisection, comparison, fuzzing, location, report


class _Shown(BaseModel):
    @classmethod
    def _of(cls, record: BaseModel, **more: Any) -> Self:
        return cls.model_construct(None, **dict(record), **more)

    def _text(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._text()

    def __str__(self) -> str:
        return self._text()

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        """IPython calls this."""
        printer.text(self._text())


class Report(_Shown, report.Report):
    """Has the fields of `report.json`."""

    # `compare` finds the saved outputs here.
    _folder: Path | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and dict(self) == dict(other)

    def _text(self) -> str:
        return terminal.to_text(self)

    def _repr_html_(self) -> str:
        return html.to_notebook(self)

    def rows(self) -> list[dict[str, object]]:
        """Returns a dict for each backend of each case, with the columns of the CSV form. A DataFrame takes them."""
        return rows.rows(self)


class Comparison(_Shown, comparison.Comparison):
    """Has the fields that `lockstep compare --json` prints."""

    def _text(self) -> str:
        return terminal.captured(lambda console: comparison_text.show_comparison(self, console))


class Location(_Shown, location.Location):
    """Has the fields of `locate.json`, and the command's exit code."""

    exit_code: int

    def _text(self) -> str:
        return "\n  ".join([self.summary, *self.evidence, *wording.location_remarks(self)])


class Bisection(_Shown, bisection.Bisection):
    """Has the fields of `bisect.json`."""

    def _text(self) -> str:
        return terminal.captured(lambda console: bisection_text.show_bisection(self, console))


class Fuzzing(_Shown, fuzzing.Fuzzing):
    """Has the fields of `fuzz.json`."""

    def _text(self) -> str:
        return terminal.captured(lambda console: fuzzing_text.show(self, console))
