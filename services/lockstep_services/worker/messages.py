"""Defines the messages between a server and its workers. Each is sent as one line of JSON.

The server sends a command. The worker answers with any number of progress events, then one result or failure. Events
have the field names of their counterparts in benchmark.proto, so the server converts them without a table.

Both sides import this module, so it uses the standard library alone.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypedDict, get_args


class TensorFile(TypedDict):
    """Describes an input tensor whose bytes are in the file at `path`."""

    name: str
    dtype: str
    shape: list[int]
    path: str


class Bucket(TypedDict):
    """Holds the fields of `Prepare` that differ from one bucket to the next."""

    model: str
    format: str
    settings: dict[str, str]
    inputs: list[TensorFile]
    dims: dict[str, int]
    cache: str


@dataclass(frozen=True)
class Prepare:
    """Asks the worker to compile a model and run it once. The result is `Prepared`."""

    model: str
    format: str
    settings: dict[str, str]
    inputs: list[TensorFile]
    dims: dict[str, int]
    options: dict[str, str]
    option_files: dict[str, str]
    threads: int
    device: str
    # This is the path of the tuning records, or empty if there are none.
    records: str
    cache: str
    # An instance moves to these CPUs. Any other worker has none here, and stays on those that it started on.
    cpus: list[int]
    requests: list[list[TensorFile]]
    buckets: list[Bucket]
    padding: dict[str, Any]
    # If this is false, the answer may be the event `needs_compiler`.
    may_compile: bool = True


@dataclass(frozen=True)
class Infer:
    """Asks the worker to run the model on other inputs and store the outputs in `blobs`. The result is `Inferred`."""

    inputs: list[TensorFile]
    blobs: str


@dataclass(frozen=True)
class FetchOutputs:
    """Asks the worker to store the outputs of its last run in `blobs`. The result is `Inferred`."""

    blobs: str


@dataclass(frozen=True)
class Measure:
    """Asks the worker to time one round. The result is `Round`."""

    # If this is empty, the inputs that the model was prepared with are timed.
    inputs: list[TensorFile]
    samples: int
    calls_per_sample: int
    discard: int
    with_copies: bool
    order: list[int]
    collect_garbage: bool


@dataclass(frozen=True)
class Serve:
    """Asks the worker to be one of several instances under load. The result is `InstanceTimes`."""

    input_sets: list[list[TensorFile]]
    # This is the path of the file through which the instances share their queue.
    queue: str
    instance: int
    instances: int
    calls: int
    discard: int
    arrivals_ms: list[float]
    batch_size: int
    busy_ms: float
    start: int
    unsampled: list[int]
    blobs: str


@dataclass(frozen=True)
class Profile:
    """Asks the worker to time each operator. The result is `Profiled`."""

    runs: int


@dataclass(frozen=True)
class Export:
    """Asks the worker to store its export, or the files that `option` writes, in `blobs`. The result is `Artifact`."""

    option: str
    blobs: str


@dataclass(frozen=True)
class Transform:
    """Asks the worker to run a transform and store its files in `blobs`. The result is `Artifact`."""

    name: str
    source: str
    format: str
    settings: dict[str, str]
    options: dict[str, str]
    blobs: str


Command = Prepare | Infer | FetchOutputs | Measure | Serve | Profile | Export | Transform
_COMMANDS: dict[str, type[Command]] = {kind.__name__: kind for kind in get_args(Command)}


class _FirstRun(TypedDict, total=False):
    transfer_ms: float
    first_run_ms: float


class Prepared(_FirstRun):
    """Says how a model was compiled. The first run's times are missing if the model cannot run here."""

    options: dict[str, str]
    notes: list[str]
    fallbacks: list[str]
    converter: str
    schedules: str
    device: str
    experimental: bool
    cannot_run: str
    engine_threads: int
    any_shape: bool
    free_sizes: bool
    loads_slowly: bool
    simulates_int8: bool
    compile_s: float
    compile_cached: bool
    newly_cached: bool
    inputs_sha256: str


class TensorBlob(TypedDict):
    """Describes an output tensor whose bytes are in the blob `sha256`."""

    name: str
    dtype: str
    shape: list[int]
    sha256: str


class Inferred(TypedDict):
    """Holds a run's outputs, and the hash of the inputs that they came from."""

    outputs: list[TensorBlob]
    inputs_sha256: str


class TimedCall(TypedDict):
    """Holds one call's time with its copies, and the root mean square of each output."""

    duration_ms: float
    # These are text, because that is how protobuf's JSON spells values that are not finite.
    output_rms: list[str]


class _MachineLoad(TypedDict, total=False):
    peak_rss_mb: float
    growth_mb: float
    wall_s: float
    other_cpu_s: float
    stolen_cpu_s: float
    first_tokens_ms: list[float]


class Round(_MachineLoad):
    """Holds one round's samples. The memory and CPU figures are missing if a remote device ran the model."""

    samples_ms: list[float]
    calls: list[TimedCall]


class SampledOutputs(Inferred):
    """Holds the outputs of one call under load."""

    input_set: int


class _Sampled(TypedDict, total=False):
    sampled: list[SampledOutputs]
    load: Round


class InstanceTimes(_Sampled):
    """Holds what one instance did in one turn under load."""

    calls_ms: list[float]
    requests: list[int]
    latencies_ms: list[float]
    end_ms: float
    checked: int


class OperatorTime(TypedDict):
    """Holds one operator's calls and milliseconds per run."""

    name: str
    kind: str
    calls: float
    ms: float


class Profiled(TypedDict):
    """Holds the times of a model's operators."""

    operators: list[OperatorTime]


class FileBlob(TypedDict):
    """Describes a file of an artifact, whose bytes are in the blob `sha256`."""

    path: str
    sha256: str


class Artifact(TypedDict):
    """Lists the files that an export or a transform has made."""

    format: str
    files: list[FileBlob]


Result = Prepared | Inferred | Round | InstanceTimes | Profiled | Artifact
FailureKind = Literal["KIND_UNSUPPORTED", "KIND_UNAVAILABLE", "KIND_ERROR", "KIND_CRASHED", "KIND_TIMEOUT"]


class Progress(TypedDict, total=False):
    """Holds either a message for the user or a new tuning record."""

    message: str
    record: str


class _Cause(TypedDict, total=False):
    in_optimiser: bool


class Failure(_Cause):
    """Says why a command has no result."""

    kind: FailureKind
    message: str
    details: str


class Event(TypedDict, total=False):
    """Holds one reply of a worker, under exactly one of these keys."""

    progress: Progress
    result: Result
    failure: Failure
    needs_compiler: bool


def encode_command(command: Command) -> bytes:
    return json.dumps([type(command).__name__, asdict(command)]).encode() + b"\n"


def decode_command(line: bytes) -> Command:
    name, fields = json.loads(line)
    return _COMMANDS[name](**fields)


def encode_event(event: Event) -> bytes:
    return json.dumps(event).encode() + b"\n"


def decode_event(line: bytes) -> Event:
    event: Event = json.loads(line)
    return event
