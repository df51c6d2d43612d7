"""Keeps the outputs that one backend gives for the cross-check."""

from collections.abc import Sequence

from lockstep._base.errors import BackendFailure
from lockstep._check.answers import Answer
from lockstep._runtime.client import Client
from lockstep_proto import benchmark_pb2 as pb
from lockstep_proto._tensors import Tensors, set_sha256


class Answers(list[Answer]):
    """Lists a backend's answers, and knows the input sets for which it has none."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, str]] = set()
        # These outputs of a random operator were the same in every run. Each is a name with an input set.
        self.steady: set[tuple[str, int]] = set()
        # These are its failures on the workload's extra sets, which may be no fault of its own.
        self.failures: dict[int, BackendFailure] = {}
        self._excused: set[int] = set()

    @property
    def skipped_sets(self) -> list[int]:
        return sorted({*self.failures, *self._excused})

    def fetch(self, client: Client, input_set: int, outputs: Sequence[pb.Tensor], *, is_under_load: bool) -> None:
        """Downloads outputs, unless it has the same already."""
        if (identity := (input_set, str(outputs))) not in self._seen:
            self._seen.add(identity)
            self.append(Answer(input_set, client.fetch(outputs), is_under_load))

    def add_exported(self, input_set: int, outputs: Tensors) -> None:
        """Adds what the backend's export gave, unless it has the same. Only outputs of numbers come back from there."""
        own = [answer.outputs for answer in self if answer.input_set == input_set]
        if own:
            whole = {x: outputs[x] if x in outputs and outputs[x].dtype != object else y for x, y in own[0].items()}
            if set_sha256(whole) not in map(set_sha256, own):
                self.append(Answer(input_set, whole, is_exported=True))

    def excuse(self, *input_sets: int) -> None:
        """Notes that these sets are not asked of it."""
        self._excused.update(input_sets)

    def drop(self, input_set: int) -> None:
        """Forgets the outputs for a set that the model may not accept."""
        self[:] = [answer for answer in self if answer.input_set != input_set]
        self.excuse(input_set)

    def clear(self) -> None:
        super().clear()
        self._seen.clear()
