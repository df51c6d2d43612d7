"""Defines what an engine's `adapter.py` is given and what it returns, as in `prepare(job: Job) -> Runner`.

An engine that reads variables as it is imported gives them from `environment(job)` in its `__init__.py`.
"""

import abc
import contextlib
import os
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lockstep_common.cache_entries import seal
from lockstep_common.padding import free_axes, shapes_of
from lockstep_proto._tensors import Array
from lockstep_services.engine_api.timing import time_calls


class Unsupported(Exception):
    """Signals that the engine cannot run this model or these inputs."""


class UnsupportedNode(Exception):
    """Says why a node cannot be translated. The importer adds the node's name."""


class OptimiserError(Exception):
    """Signals that the engine runs the model, but not with its optimisations. That is an error, and no refusal."""


class Unavailable(Exception):
    """Signals that the engine or the device is missing."""


class NeedsCompiler(Exception):
    """Asks for another worker to fill the job's cache. This one is then given the job again."""


@dataclass(frozen=True)
class Job:
    """Describes the model that an adapter is to prepare, with its inputs and options."""

    model: Path
    inputs: Mapping[str, Array]
    dims: Mapping[str, int]
    # This holds only the options that the user set.
    options: Mapping[str, str]
    threads: int
    # This folder belongs to this model, these shapes and options, this environment and this hardware. It may not exist.
    cache: Path
    progress: Callable[[str], None]
    # This is cpu or cuda. The worker sees one GPU at most, so it is always number 0.
    device: str = "cpu"
    # Each tuning record is one line.
    records: list[str] = field(default_factory=list)
    on_record: Callable[[str], None] = lambda _: None
    # The format is onnx or one of the engine's `formats`. The settings are what it needs besides its files.
    # For the copy that the layer check compiles, the setting `timed_options` holds the timed model's `Build.options` as
    # JSON, so that the adapter can make the same choices.
    format: str = "onnx"
    settings: Mapping[str, str] = field(default_factory=dict)
    # This maps each option of the type `file` to its file.
    files: Mapping[str, Path] = field(default_factory=dict)
    # If the timed calls differ in size, these are their inputs, the smallest first.
    requests: Sequence[Mapping[str, Array]] = ()
    # If this is false, an adapter that lacks a build raises `NeedsCompiler`, so that the timed worker stays small.
    # It is false in the timed workers of an engine whose manifest has `compiler_preload`.
    may_compile: bool = True

    @property
    def free_axes(self) -> dict[str, list[int]]:
        """Returns the axes in which the requests differ, by input. `dims` has no value for those."""
        return free_axes([*map(shapes_of, self.requests)])

    def add_record(self, line: str) -> None:
        """Adds a tuning record, and sends it to the client at once."""
        self.records.append(line)
        self.on_record(line)

    def flag(self, name: str, default: bool = False) -> bool:
        """Returns the value of an option of the type `flag`."""
        return self.options[name] == "true" if name in self.options else default

    def cached(self, name: str, build: Callable[[Path], None]) -> tuple[Path, bool]:
        """Returns a folder that `build` has filled, and whether it was there already.

        It appears whole or not at all.
        """
        entry = self.cache / name
        if entry.exists():
            return entry, True
        self.cache.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=self.cache, prefix="partial-"))
        try:
            build(partial)
            seal(partial)
            try:
                partial.rename(entry)
            except OSError:
                # If the entry exists, another run has built it meanwhile.
                if not entry.exists():
                    raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return entry, False


@dataclass(frozen=True)
class TransformJob:
    """Describes the work of a transform.

    A transform is the function `transform(job) -> (format, files)` in the engine's module of the transform's name.
    """

    source: Path
    format: str
    settings: Mapping[str, str]
    options: Mapping[str, str]
    # The transform writes the files that it returns into this folder.
    folder: Path
    progress: Callable[[str], None]


@dataclass
class Build:
    """Says how a model was prepared, for the report."""

    options: dict[str, bool | int | str]
    cached: bool = False
    converter: str = ""
    notes: list[str] = field(default_factory=list)
    # This says where the schedules of its loops come from, for an engine that can be given some.
    schedules: str = ""
    # This is true if the build takes a path that has had little or no testing on real hardware.
    experimental: bool = False
    # This names the device that the model runs on, if that is not in this machine.
    remote_device: str = ""
    # If the model can only be exported, this says why.
    cannot_run: str = ""
    # This is true if the model takes inputs of other shapes without being prepared again.
    any_shape: bool = False
    # This is true if the engine computes in float between any DequantizeLinear and QuantizeLinear.
    simulates_int8: bool = True
    # These name the optimisations that were given up because they failed or gave wrong results.
    # Two builds of an engine are compared in these.
    fallbacks: list[str] = field(default_factory=list)
    # The engine itself says that it has this many threads. It is 0 if it cannot say.
    threads: int = 0
    # This is true if the model takes other sizes in the job's `free_axes`. Without it, a mix gets buckets.
    free_sizes: bool = False
    # This is true if loading other values takes so long that all timed calls should read the same.
    loads_slowly: bool = False


@dataclass(frozen=True)
class Operator:
    """Records one call of one kernel."""

    name: str
    kind: str
    ms: float


class Runner(abc.ABC):
    """Runs a compiled model. Only `run` is timed.

    A subclass sets `build` and implements `load`, `run` and `outputs`. The other methods are optional.
    """

    build: Build

    @abc.abstractmethod
    def load(self, inputs: Mapping[str, Array]) -> None:
        """Puts the inputs on the device."""

    @abc.abstractmethod
    def run(self) -> None:
        """Computes the outputs, and returns when they are ready."""

    @abc.abstractmethod
    def outputs(self) -> dict[str, Array]:
        """Returns the last run's outputs, under the model's names."""

    def share(self, inputs: Mapping[str, Array]) -> bool:
        """Loads aligned inputs without copying them, so that later runs see changes. Returns False if it cannot.

        With it, `generate` need not copy the key/value cache on each step.
        """
        return False

    def time(self, samples: int, calls_per_sample: int) -> list[float]:
        """Returns each sample's milliseconds per call.

        Only a remote device, which times itself, needs to override this.
        """
        return time_calls(self.run, samples, calls_per_sample)

    def profile(self, runs: int) -> list[Operator]:
        """Returns every kernel call of `runs` warm runs on the loaded inputs, for --profile."""
        return []

    def export(self, folder: Path) -> dict[str, object]:
        """Saves what is timed for --export, and returns the settings for the engine's `standalone.py`."""
        raise Unsupported("this engine has no export")

    def write(self, option: str, folder: Path) -> None:
        """Writes the files that an option of the type `output-file` or `output-folder` asks for."""
        raise Unsupported(f"this engine has no option {option} that writes files")


class Decoder(abc.ABC):
    """Runs a language model and keeps its key/value cache. Both methods return the next token's logits."""

    build: Build

    @abc.abstractmethod
    def start(self, prompt: Array) -> Array:
        """Empties the cache, and reads a batch of prompts."""

    @abc.abstractmethod
    def step(self, tokens: Array) -> Array:
        """Reads one more token for each prompt."""

    def profile(self, runs: int) -> list[Operator]:
        """Returns every kernel call of `runs` steps."""
        return []


def last_line(error: BaseException) -> str:
    """Returns an error's cause, without the native stack trace that engines wrap it in."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, KeyError) and frames and frames[-1].f_locals.get("self") is os.environ:
        return f"the variable {error} is not set here: the local launcher passes those in LOCKSTEP_WORKER_ENV"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if lines and lines[0].startswith("Traceback"):
        return lines[-1][:600]
    # MegEngine puts what failed after the place in its source.
    return (
        " ".join(lines[:3]).rpartition("extra message: ")[2].removesuffix(" backtrace:")[:600] or type(error).__name__
    )


@contextlib.contextmanager
def refusing(prefix: str) -> Iterator[None]:
    """Turns an importer's errors into `Unsupported`, since they mean that it cannot take the model."""
    try:
        yield
    except (Unsupported, MemoryError, OSError):
        raise
    except Exception as error:
        raise Unsupported(f"{prefix}: {last_line(error)}") from error
