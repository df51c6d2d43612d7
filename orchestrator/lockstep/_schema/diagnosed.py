"""Gives a stored record its diagnostics, beside the lists of sentences that it has always had."""

from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar, Self

from pydantic import BaseModel, Field, model_validator

from lockstep._base.diagnostics import Diagnostic, Severity

# This is the kind of a sentence from a file that holds no diagnostics.
STORED = "stored"


def stored(severity: Severity, sentences: Iterable[str]) -> Iterator[Diagnostic]:
    return (Diagnostic(STORED, severity, text=text) for text in sentences)


class Diagnosed(BaseModel):
    # This names the field that lists the sentences of each severity.
    sentence_lists: ClassVar[Mapping[Severity, str]] = {"note": "notes", "warning": "notes"}

    diagnostics: list[Diagnostic] = Field(
        default=[], description="All that Lockstep says about it, as values with a kind."
    )

    def keep(self, diagnostic: Diagnostic) -> None:
        if diagnostic not in self.diagnostics:
            self.diagnostics.append(diagnostic)
            if name := self._list_for(diagnostic):
                getattr(self, name).append(diagnostic.text)

    def _list_for(self, diagnostic: Diagnostic) -> str | None:
        return self.sentence_lists.get(diagnostic.severity)

    def _migrated(self) -> Iterator[Diagnostic]:
        """Yields the diagnostics of a record that was stored without any. A shared list has its first severity."""
        severities = {name: severity for severity, name in reversed([*self.sentence_lists.items()])}
        for name, severity in reversed(severities.items()):
            yield from stored(severity, getattr(self, name))

    @model_validator(mode="after")
    def _migrate(self) -> Self:
        if "diagnostics" not in self.model_fields_set:
            self.diagnostics = [*self._migrated()]
        return self
