"""Keeps the test data apart from all that the tools see."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import UsageError
from lockstep._workflows.compress.data import Row, RowFile, spool
from lockstep_proto._tensors import Tensors

# One in this many test samples is taken for validation, where the user gives none for that.
_VALIDATION_PART = 3


def _digest(row: Tensors) -> bytes:
    return hashlib.blake2b(b"".join(array.tobytes() for array in row.values()), digest_size=12).digest()


class Selection:
    """Yields the rows whose hashes are in a set, as often as it is asked. Copies of a row go together."""

    def __init__(self, rows: Iterable[Row], digests: set[bytes]) -> None:
        self._rows, self.digests = rows, digests

    def __iter__(self) -> Iterator[Row]:
        return (row for row in self._rows if _digest(row[0]) in self.digests)


class HeldOut(Selection):
    """Holds the test data, less any samples that have been taken from it. `notes` say what was shared or taken."""

    def __init__(self, rows: Iterable[Row]) -> None:
        super().__init__(rows, set())
        self.notes: list[Diagnostic] = []
        self._whole = hashlib.sha256()
        for row, label in rows:
            self.digests.add(digest := _digest(row))
            self._whole.update(digest + repr(np.asarray(label).tolist()).encode())

    @property
    def sha256(self) -> str:
        return self._whole.hexdigest()

    def _give_up(self, digests: set[bytes]) -> None:
        self.digests -= digests
        self._whole.update(b"".join(sorted(digests)))

    def spool_others(self, rows: Iterable[Row], limit: int | None, folder: Path, flag: str) -> RowFile:
        """Saves the rows that are not in the test data. There may be none."""
        shared = 0

        def others() -> Iterator[Tensors]:
            nonlocal shared
            for row, _ in rows:
                shared += (is_shared := _digest(row) in self.digests)
                yield from () if is_shared else (row,)

        spooled = spool(itertools.islice(others(), limit), folder, flag)
        if shared and spooled.count:
            self.notes.append(Note.SHARED_SAMPLES.of(flag=flag, count=shared))
        return spooled

    def take_for_calibration(self, rows: Iterable[Row], limit: int, folder: Path, flag: str) -> RowFile:
        """Saves rows that are in the test data, and leaves them out of it. At least half of the test data stays."""
        taken = spool((row for row, _ in itertools.islice(rows, min(limit, len(self.digests) // 2))), folder, flag)
        if not taken.count:
            raise UsageError(f"{flag}: its one sample cannot both calibrate and test: give more")
        self._give_up({_digest(row) for row, _ in taken})
        self.notes.append(Note.TAKEN_TO_CALIBRATE.of(count=taken.count))
        return taken

    def take_for_validation(self) -> Selection:
        """Takes samples by their hashes, since files are often sorted by class."""
        if not (taken := set(sorted(self.digests)[::_VALIDATION_PART])) or taken == self.digests:
            raise UsageError("--test-data has too few samples to give some for choosing the float layers")
        self._give_up(taken)
        self.notes.append(Note.TAKEN_TO_VALIDATE.of(count=len(taken)))
        return Selection(self._rows, taken)

    def others_of(self, rows: Iterable[Row], flag: str) -> Selection:
        own = HeldOut(rows).digests
        if not own - self.digests:
            raise UsageError(f"{flag}: every sample is in the test data too: drop it, and some of those are taken")
        if shared := len(own & self.digests):
            self.notes.append(Note.SHARED_SAMPLES.of(flag=flag, count=shared))
        return Selection(rows, own - self.digests)
