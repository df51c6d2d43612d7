"""What an engine's `adapter.py` is given, and what it gives back: `prepare(job: Job) -> Runner`.

An engine that reads variables as it is imported gives them from `environment(job)` in its `__init__.py`.
"""

import abc
import contextlib
import os
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lockstep_proto._entries import seal
from lockstep_proto._tensors import Array
from lockstep_services.engine_api.timing import time_calls


class Unsupported(Exception):
    """The engine cannot honour this model or these inputs."""


class Unavailable(Exception):
    """The engine or the device is not there."""


@dataclass(frozen=True)
class Job:
    model: Path
    inputs: Mapping[str, Array]
    dims: Mapping[str, int]
    # Only those that the user set.
    options: Mapping[str, str]
    threads: int
    # Belongs to this model, these shapes and options, this environment and this CPU. It may not exist yet.
    cache: Path
    progress: Callable[[str], None]
    # cpu or cuda. The worker sees one GPU at most, so it is always number 0.
    device: str = "cpu"
    # Tuning records, one line each.
    records: list[str] = field(default_factory=list)
    on_record: Callable[[str], None] = lambda _: None
    # One of the engine's `formats`, or onnx, and what that needs besides its files.
    format: str = "onnx"
    settings: Mapping[str, str] = field(default_factory=dict)
    # By option, for those whose value is a file.
    files: Mapping[str, Path] = field(default_factory=dict)

    def add_record(self, line: str) -> None:
        self.records.append(line)
        self.on_record(line)

    def flag(self, name: str, default: bool = False) -> bool:
        return self.options[name] == "true" if name in self.options else default

    def cached(self, name: str, build: Callable[[Path], None]) -> tuple[Path, bool]:
        """A folder that `build` has filled, and whether it was there already. It appears whole or not at all."""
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
                if not entry.exists():  # otherwise another run built it meanwhile
                    raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return entry, False


@dataclass(frozen=True)
class TransformJob:
    """What a transform is given: `transform(order) -> (format, files)`, in the engine's module of its name."""

    source: Path
    format: str
    settings: Mapping[str, str]
    options: Mapping[str, str]
    # For the files that it returns.
    folder: Path
    progress: Callable[[str], None]


@dataclass
class Build:
    """How a model was prepared."""

    options: dict[str, bool | int | str]
    cached: bool = False
    converter: str = ""
    notes: list[str] = field(default_factory=list)
    # Whose schedules it uses, if not the engine's own.
    schedules: str = ""
    # Whether it takes a path that has never run on real hardware.
    experimental: bool = False
    # The device that it runs on, if that is not in this machine.
    remote_device: str = ""
    # Why it can only be exported.
    cannot_run: str = ""
    # Whether it takes inputs of other shapes as it is.
    any_shape: bool = False
    # Whether it computes in float between DequantizeLinear and QuantizeLinear, if the model has those.
    simulates_int8: bool = True


@dataclass(frozen=True)
class Operator:
    """One call of one kernel."""

    name: str
    kind: str
    ms: float


class Runner(abc.ABC):
    """A compiled model. Only `run` is timed."""

    build: Build

    @abc.abstractmethod
    def load(self, inputs: Mapping[str, Array]) -> None:
        """Puts the inputs on the device."""

    @abc.abstractmethod
    def run(self) -> None:
        """Computes the outputs, and returns when they are ready."""

    @abc.abstractmethod
    def outputs(self) -> dict[str, Array]:
        """The last run's outputs, under the model's names."""

    def time(self, samples: int, calls_per_sample: int) -> list[float]:
        """Only a remote device, which times itself, has a reason to override this."""
        return time_calls(self.run, samples, calls_per_sample)

    def profile(self, runs: int) -> list[Operator]:
        """Every kernel call of so many warm runs, on the loaded inputs."""
        return []

    def export(self, folder: Path) -> dict[str, object]:
        """Saves what is timed, and returns the settings for the engine's `standalone.py`."""
        raise Unsupported("this engine has no export")

    def write(self, option: str, folder: Path) -> None:
        """What an option of the type `output` asks for."""
        raise Unsupported(f"this engine has no option {option} that writes files")


def last_line(error: BaseException) -> str:
    """The cause, from messages that engines wrap in native stack traces."""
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
    """Around an importer: whatever it raises means that it cannot take the model."""
    try:
        yield
    except (Unsupported, MemoryError, OSError):
        raise
    except Exception as error:
        raise Unsupported(f"{prefix}: {last_line(error)}") from error
