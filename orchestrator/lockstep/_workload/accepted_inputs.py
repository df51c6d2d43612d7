"""Tries inputs that rest on a guess on the plain engine, and looks for others if the model does not accept them."""

import contextlib
import itertools
import json
import re
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lockstep._base.cache import cached_file, fingerprint
from lockstep._base.diagnostics import Note, of_kind
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.progress import Progress
from lockstep._base.text import listed, shape_text
from lockstep._config.specs import CaseSpec
from lockstep._data.generate import InputGenerator
from lockstep._engines.discovery import plain_engine
from lockstep._onnx.shapes import axis_name, is_symbol
from lockstep._onnx.validity import why_invalid
from lockstep._workload.trials import Trials
from lockstep._workload.workload import Workload
from lockstep_proto._blobs import file_sha256

_MOST_TRIALS, _MOST_SECONDS = 150, 90
_LINE_HEIGHTS = (48, 32, 64)
# The others are sides that halve evenly, and lengths of audio.
_USUAL_SIZES = (*_LINE_HEIGHTS, 256, 512, 640, 1024, 16000)
_LARGEST_QUOTED = 1 << 16


@dataclass(frozen=True)
class Guess:
    """Holds sizes of dimensions, and values of integer inputs."""

    sizes: Mapping[str, int] = field(default_factory=dict)
    fills: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Unknowns:
    """Names the integer inputs that have no known meaning, and the sizes that are sides of an image."""

    integers: Sequence[str]
    sides: Collection[str]
    batch: int


def neighbours(guess: Guess, unknowns: Unknowns, error: str) -> Iterator[Guess]:
    """Yields the guesses that differ in one thing, the likeliest first.

    A size of 1 often passes only because it is broadcast or pooled away, so sums and usual sides come before it.
    """
    sizes = guess.sizes

    def resized(values: Sequence[int]) -> Iterator[Guess]:
        return (replace(guess, sizes={**sizes, name: value}) for value in values for name in reversed([*sizes]))

    for size, name in itertools.product(_LINE_HEIGHTS, (name for name in sizes if name in unknowns.sides)):
        yield replace(guess, sizes={**sizes, name: size})
    for name in reversed([*sizes]):
        others = [size for other, size in sizes.items() if other != name]
        for total in (*map(sum, itertools.combinations(others, 2)), *(size + 1 for size in others)):
            yield replace(guess, sizes={**sizes, name: total})
    yield from resized([unknowns.batch])
    for value, name in itertools.product((*dict.fromkeys(sizes.values()), 1, 0), unknowns.integers):
        yield replace(guess, fills={**guess.fills, name: value})
    # Engines put the sizes that they expected at the end, after the place in their source.
    quoted = [int(number) for number in re.findall(r"(?<![\w.:/])[0-9]+(?![\w/])", error)][::-1]
    yield from resized([size for size in dict.fromkeys(quoted) if 1 < size <= _LARGEST_QUOTED][:4])
    for size in _USUAL_SIZES:
        if len(sizes) > 1 and size >= 256:
            yield replace(guess, sizes=dict.fromkeys(sizes, size))
        yield from resized([size])


def search(first: Guess, error: str, unknowns: Unknowns, trial: Callable[[Guess], str]) -> Guess | None:
    """Returns a guess for which `trial` gives no error. One that fails in a new place is built upon in its turn."""
    pending, tried, places = deque([(first, error)]), [first], {re.sub("[0-9]+(?![\\w/'])", "", error)}
    deadline = time.monotonic() + _MOST_SECONDS
    while pending:
        start, error = pending.popleft()
        for guess in neighbours(start, unknowns, error):
            if len(tried) > _MOST_TRIALS or time.monotonic() > deadline:
                return None
            if guess not in tried:
                tried.append(guess)
                if not (found := trial(guess)):
                    return guess
                if (place := re.sub("[0-9]+(?![\\w/'])", "", found)) not in places:
                    places.add(place)
                    pending.append((guess, found))
    return None


def _advice(workload: Workload, integers: Sequence[str]) -> str:
    guessed = workload.shapes.guessed
    flags = [f"--dim {name}=N" for name in guessed if name in workload.shapes.dims]
    for spec in workload.model.inputs:
        dims, shape = spec.dims or (), workload.shapes.by_input[spec.name]
        if 0 in dims:
            return f"the model fixes an axis of {spec.name!r} at 0: export it with a size or a name for that axis"
        open_axes = [axis for axis, dim in enumerate(dims) if not is_symbol(dim) and axis_name(spec, axis) in guessed]
        if open_axes:
            sizes = ["N" if axis in open_axes else size for axis, size in enumerate(shape)]
            flags.append(f"--shape {spec.name}={shape_text(sizes)}")
    flags += [f"--rng '{name}:randint(LOW,HIGH)'" for name in integers]
    return f"pass {' '.join(flags)}, or real data with --inputs"


def _find(workload: Workload, integers: Sequence[str], load: Callable[[Guess], Workload], trials: Trials) -> Guess:
    def error_on(one: Workload) -> str:
        return trials.run(one.model, one.input_sets[0]).error

    def trial(guess: Guess) -> str:
        try:
            return error_on(load(guess))
        except UsageError:  # The inputs would be too large, say.
            return error

    if not (error := error_on(workload)) or why_invalid(workload.model):
        return Guess()
    images = (one for one in workload.model.inputs if one.dims and len(one.dims) == 4 and {1, 3} & {*one.dims[1::2]})
    sides = {axis_name(one, axis) for one in images for axis in range(4)}
    unknowns = Unknowns(integers, sides, workload.spec.inputs.shape.batch_size or 1)
    if found := search(Guess(workload.shapes.guessed), error, unknowns, trial):
        return found
    shapes = ", ".join(f"{name} {shape_text(shape)}" for name, shape in workload.shapes.by_input.items())
    raise UsageError(
        f"Lockstep found no inputs that the model accepts: {_advice(workload, integers)}. "
        f"With {shapes}, {plain_engine().name} says: {error}"
    )


def with_accepted_inputs(
    workload: Workload, reload: Callable[[CaseSpec], Workload], trials: Trials, progress: Progress
) -> Workload:
    """Raises UsageError if it finds none. If the plain engine cannot load the model, the guesses stand."""
    spec, shapes = workload.spec, workload.shapes
    is_generated = not spec.inputs.sources and not spec.inputs.draws_one_uniform_set
    integers = InputGenerator(workload.model, spec).unexplained_integers(shapes) if is_generated else []
    has_empty_axis = any(0 in (one.dims or ()) for one in workload.model.inputs)
    # Data that keeps its own sizes has been tried in another way.
    keeps_sizes = workload.batches and workload.batches.encoder.keeps_sizes
    if keeps_sizes or not (shapes.guessed or integers or (is_generated and has_empty_axis)):
        return workload

    def load(guess: Guess) -> Workload:
        return reload(spec.updated(guesses=guess.sizes, fills=guess.fills))

    def guess_as_json() -> bytes:
        with progress.step("Trying the inputs"):
            found = _find(workload, integers, load, trials)
        return json.dumps([found.sizes, found.fills]).encode()

    code = file_sha256(Path(__file__))
    model = workload.model
    key = fingerprint(model.sha256, model.outputs, workload.input_set_sha256[0], [*shapes.guessed], code)
    with contextlib.suppress(BackendFailure):
        guess = Guess(*json.loads(cached_file(f"inputs-{key}", "guess.json", guess_as_json).read_bytes()))
        if guess != Guess():
            notes = [Note.FILLED_INPUT.of(name=name, value=value) for name, value in guess.fills.items()]
            if found := {name: size for name, size in guess.sizes.items() if size != shapes.guessed.get(name)}:
                refused = {name: shapes.guessed[name] for name in found}
                notes.insert(0, Note.REFUSED_SIZES.of(first=refused, found=found))
            return load(guess).with_notes(*notes)
    return workload


def check_settings(workload: Workload, trials: Trials) -> None:
    """Asks for the inputs that set a model up, if random values for them make its outputs NaN."""
    spec = workload.spec
    if spec.inputs.draws_one_uniform_set:
        return
    names = InputGenerator(workload.model, spec).free_settings(workload.shapes)
    if spec.inputs.sources:
        generated = of_kind(workload.notes, Note.GENERATED_INPUTS)
        names = [name for name in names if any(name in note.facts["names"] for note in generated)]
    for inputs in workload.input_sets[: workload.given_sets] if names else ():
        if outputs := trials.outputs_with_nan(workload.model, inputs):
            flags = " ".join(f"--rng '{name}:uniform(LOW,HIGH)'" for name in names)
            raise UsageError(
                f"random values for {listed([*map(repr, names)])} make the output {outputs[0]!r} NaN: "
                f"give their real ranges with {flags}, or real data with --inputs"
            )
