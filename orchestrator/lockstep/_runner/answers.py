"""Keeps the outputs that one backend gives for the cross-check."""

from collections.abc import Iterator, Sequence

from lockstep._base.errors import BackendFailure
from lockstep._check.pairs import Answer
from lockstep._runtime.client import Client
from lockstep_proto import benchmark_pb2 as pb


class Answers:
    def __init__(self) -> None:
        self._kept: list[Answer] = []
        self._seen: set[tuple[int, str]] = set()
        # These outputs of a random operator were the same in every run. Each is a name with an input set.
        self.steady: set[tuple[str, int]] = set()
        # These are its failures on the workload's extra sets, which may be no fault of its own.
        self.failures: dict[int, BackendFailure] = {}
        self._excused: set[int] = set()

    def __iter__(self) -> Iterator[Answer]:
        return iter(self._kept)

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> Answer:
        return self._kept[index]

    @property
    def skipped_sets(self) -> list[int]:
        return sorted({*self.failures, *self._excused})

    def add(self, *answers: Answer) -> None:
        self._kept += answers

    def fetch(self, client: Client, input_set: int, outputs: Sequence[pb.Tensor], *, is_under_load: bool) -> None:
        """Downloads outputs, unless it has the same already."""
        if (identity := (input_set, str(outputs))) not in self._seen:
            self._seen.add(identity)
            self.add(Answer(input_set, client.fetch(outputs), is_under_load))

    def excuse(self, *input_sets: int) -> None:
        """Notes that these sets are not asked of it."""
        self._excused.update(input_sets)

    def drop(self, input_set: int) -> None:
        """Forgets the outputs for a set that the model may not accept."""
        self._kept = [answer for answer in self._kept if answer.input_set != input_set]
        self.excuse(input_set)

    def clear(self) -> None:
        self._kept.clear()
        self._seen.clear()
