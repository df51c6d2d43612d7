"""Gets the tensors inside a model from a backend."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from lockstep._base.artifacts import Artifact
from lockstep._base.errors import BackendFailure
from lockstep._onnx.layered.gain import GAIN
from lockstep._onnx.layered.model import LayeredModel
from lockstep._runner.backend_run import BackendRun
from lockstep._runtime.session import Session
from lockstep_proto._tensors import Tensors, array_sha256


@dataclass(frozen=True)
class Shown:
    """Stands for the tensors of one run. They are downloaded only if their hashes are new."""

    inputs: Tensors
    hashes: Mapping[str, str]
    fetch: Callable[[], Tensors]


@contextlib.contextmanager
def _failing_as_the_copy() -> Iterator[None]:
    try:
        yield
    except BackendFailure as failure:
        raise failure.during("the copy that shows its layers fails") from None


def _like_the_timed(copy: Artifact, run: BackendRun) -> Artifact:
    """Tells the engine how its options took effect, so that it need not choose its optimisations again."""
    options = json.dumps(dict(run.prepared.options if run.prepared else {}), sort_keys=True)
    return replace(copy, settings={**copy.settings, "timed_options": options})


@contextlib.contextmanager
def showing(run: BackendRun, model: LayeredModel, tensors: Sequence[str]) -> Iterator[Callable[[Tensors, int], Shown]]:
    """Yields a function of the inputs with their gain, and of their input set. Both raise BackendFailure."""
    sessions: list[Session] = []

    def from_answers(inputs: Tensors, input_set: int) -> Shown:
        outputs = next(answer.outputs for answer in run.answers if answer.input_set == input_set)
        shown = {name: outputs[name] for name in tensors if name in outputs}
        return Shown(inputs, {name: array_sha256(array) for name, array in shown.items()}, lambda: shown)

    def from_copy(inputs: Tensors, _input_set: int) -> Shown:
        taken = {name: array for name, array in inputs.items() if name != GAIN or model.scaled}
        with _failing_as_the_copy():
            if sessions:
                sessions[0].client.release(tensors=True)
                outputs = sessions[0].run(taken)
            else:
                sessions.append(
                    run.opener.open_copy(_like_the_timed(model.exposing(tensors), run), model.model, taken, tensors)
                )
                outputs = sessions[0].run()
        fetch = functools.cache(lambda: sessions[0].client.fetch(outputs))
        return Shown(inputs, {one.name: f"{one.dtype} {one.shape} {one.sha256}" for one in outputs}, fetch)

    # A model of one layer shows all that is needed as it is.
    has_all = not model.scaled and all(answer.outputs.keys() >= {*tensors} for answer in run.answers)
    try:
        yield from_answers if has_all and model.model.inputs == run.model.inputs else from_copy
    finally:
        for session in sessions:
            session.close()
            session.client.release(tensors=True)
