from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tensor(_message.Message):
    __slots__ = ("name", "dtype", "shape", "sha256")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    sha256: str
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., sha256: _Optional[str] = ...) -> None: ...

class File(_message.Message):
    __slots__ = ("path", "sha256")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    path: str
    sha256: str
    def __init__(self, path: _Optional[str] = ..., sha256: _Optional[str] = ...) -> None: ...

class Artifact(_message.Message):
    __slots__ = ("format", "files", "settings")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    format: str
    files: _containers.RepeatedCompositeFieldContainer[File]
    settings: _containers.ScalarMap[str, str]
    def __init__(self, format: _Optional[str] = ..., files: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., settings: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message", "details", "in_optimiser")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Failure.Kind]
        KIND_UNSUPPORTED: _ClassVar[Failure.Kind]
        KIND_UNAVAILABLE: _ClassVar[Failure.Kind]
        KIND_ERROR: _ClassVar[Failure.Kind]
        KIND_CRASHED: _ClassVar[Failure.Kind]
        KIND_TIMEOUT: _ClassVar[Failure.Kind]
    KIND_UNSPECIFIED: Failure.Kind
    KIND_UNSUPPORTED: Failure.Kind
    KIND_UNAVAILABLE: Failure.Kind
    KIND_ERROR: Failure.Kind
    KIND_CRASHED: Failure.Kind
    KIND_TIMEOUT: Failure.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    IN_OPTIMISER_FIELD_NUMBER: _ClassVar[int]
    kind: Failure.Kind
    message: str
    details: str
    in_optimiser: bool
    def __init__(self, kind: _Optional[_Union[Failure.Kind, str]] = ..., message: _Optional[str] = ..., details: _Optional[str] = ..., in_optimiser: _Optional[bool] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("message", "record")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    message: str
    record: str
    def __init__(self, message: _Optional[str] = ..., record: _Optional[str] = ...) -> None: ...

class Host(_message.Message):
    __slots__ = ("cpu", "architecture", "kernel", "cpuset", "cores", "cpu_quota", "machine_id")
    CPU_FIELD_NUMBER: _ClassVar[int]
    ARCHITECTURE_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    CPUSET_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    CPU_QUOTA_FIELD_NUMBER: _ClassVar[int]
    MACHINE_ID_FIELD_NUMBER: _ClassVar[int]
    cpu: str
    architecture: str
    kernel: str
    cpuset: _containers.RepeatedScalarFieldContainer[int]
    cores: int
    cpu_quota: float
    machine_id: str
    def __init__(self, cpu: _Optional[str] = ..., architecture: _Optional[str] = ..., kernel: _Optional[str] = ..., cpuset: _Optional[_Iterable[int]] = ..., cores: _Optional[int] = ..., cpu_quota: _Optional[float] = ..., machine_id: _Optional[str] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("protocol_version", "engine", "version", "options", "packages", "host", "formats", "service_id", "importing", "scenarios", "available_mb", "fixed_shapes", "reads_paths")
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class PackagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    PACKAGES_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    FORMATS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_ID_FIELD_NUMBER: _ClassVar[int]
    IMPORTING_FIELD_NUMBER: _ClassVar[int]
    SCENARIOS_FIELD_NUMBER: _ClassVar[int]
    AVAILABLE_MB_FIELD_NUMBER: _ClassVar[int]
    FIXED_SHAPES_FIELD_NUMBER: _ClassVar[int]
    READS_PATHS_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    engine: str
    version: str
    options: _containers.ScalarMap[str, str]
    packages: _containers.ScalarMap[str, str]
    host: Host
    formats: _containers.RepeatedScalarFieldContainer[str]
    service_id: str
    importing: bool
    scenarios: _containers.RepeatedScalarFieldContainer[str]
    available_mb: float
    fixed_shapes: bool
    reads_paths: bool
    def __init__(self, protocol_version: _Optional[int] = ..., engine: _Optional[str] = ..., version: _Optional[str] = ..., options: _Optional[_Mapping[str, str]] = ..., packages: _Optional[_Mapping[str, str]] = ..., host: _Optional[_Union[Host, _Mapping]] = ..., formats: _Optional[_Iterable[str]] = ..., service_id: _Optional[str] = ..., importing: _Optional[bool] = ..., scenarios: _Optional[_Iterable[str]] = ..., available_mb: _Optional[float] = ..., fixed_shapes: _Optional[bool] = ..., reads_paths: _Optional[bool] = ...) -> None: ...

class LeaseRequest(_message.Message):
    __slots__ = ("lease",)
    LEASE_FIELD_NUMBER: _ClassVar[int]
    lease: str
    def __init__(self, lease: _Optional[str] = ...) -> None: ...

class LeaseResponse(_message.Message):
    __slots__ = ("lease", "expires_in_s")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_IN_S_FIELD_NUMBER: _ClassVar[int]
    lease: str
    expires_in_s: float
    def __init__(self, lease: _Optional[str] = ..., expires_in_s: _Optional[float] = ...) -> None: ...

class UploadRequest(_message.Message):
    __slots__ = ("lease", "sha256", "data", "path")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    lease: str
    sha256: str
    data: bytes
    path: str
    def __init__(self, lease: _Optional[str] = ..., sha256: _Optional[str] = ..., data: _Optional[bytes] = ..., path: _Optional[str] = ...) -> None: ...

class UploadResponse(_message.Message):
    __slots__ = ("sha256",)
    SHA256_FIELD_NUMBER: _ClassVar[int]
    sha256: str
    def __init__(self, sha256: _Optional[str] = ...) -> None: ...

class DownloadRequest(_message.Message):
    __slots__ = ("lease", "sha256")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    lease: str
    sha256: str
    def __init__(self, lease: _Optional[str] = ..., sha256: _Optional[str] = ...) -> None: ...

class DownloadResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class TransformRequest(_message.Message):
    __slots__ = ("lease", "name", "source", "options", "timeout_s")
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LEASE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    lease: str
    name: str
    source: Artifact
    options: _containers.ScalarMap[str, str]
    timeout_s: float
    def __init__(self, lease: _Optional[str] = ..., name: _Optional[str] = ..., source: _Optional[_Union[Artifact, _Mapping]] = ..., options: _Optional[_Mapping[str, str]] = ..., timeout_s: _Optional[float] = ...) -> None: ...

class TransformResponse(_message.Message):
    __slots__ = ("progress", "result", "failure")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    progress: Progress
    result: Artifact
    failure: Failure
    def __init__(self, progress: _Optional[_Union[Progress, _Mapping]] = ..., result: _Optional[_Union[Artifact, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class InputSet(_message.Message):
    __slots__ = ("inputs",)
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    def __init__(self, inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ...) -> None: ...

class Bucket(_message.Message):
    __slots__ = ("model", "inputs", "dims")
    class DimsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    model: Artifact
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    dims: _containers.ScalarMap[str, int]
    def __init__(self, model: _Optional[_Union[Artifact, _Mapping]] = ..., inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., dims: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Padding(_message.Message):
    __slots__ = ("inputs", "outputs")
    class Input(_message.Message):
        __slots__ = ("name", "axes", "fill")
        NAME_FIELD_NUMBER: _ClassVar[int]
        AXES_FIELD_NUMBER: _ClassVar[int]
        FILL_FIELD_NUMBER: _ClassVar[int]
        name: str
        axes: _containers.RepeatedScalarFieldContainer[int]
        fill: float
        def __init__(self, name: _Optional[str] = ..., axes: _Optional[_Iterable[int]] = ..., fill: _Optional[float] = ...) -> None: ...
    class Output(_message.Message):
        __slots__ = ("name", "axis", "input", "input_axis")
        NAME_FIELD_NUMBER: _ClassVar[int]
        AXIS_FIELD_NUMBER: _ClassVar[int]
        INPUT_FIELD_NUMBER: _ClassVar[int]
        INPUT_AXIS_FIELD_NUMBER: _ClassVar[int]
        name: str
        axis: int
        input: str
        input_axis: int
        def __init__(self, name: _Optional[str] = ..., axis: _Optional[int] = ..., input: _Optional[str] = ..., input_axis: _Optional[int] = ...) -> None: ...
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Padding.Input]
    outputs: _containers.RepeatedCompositeFieldContainer[Padding.Output]
    def __init__(self, inputs: _Optional[_Iterable[_Union[Padding.Input, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Padding.Output, _Mapping]]] = ...) -> None: ...

class PrepareRequest(_message.Message):
    __slots__ = ("lease", "model", "inputs", "dims", "options", "threads", "device", "timeout_s", "records", "skip_cache", "shared_worker", "option_files", "instances", "instance", "requests", "buckets", "padding")
    class DimsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class OptionFilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: File
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[File, _Mapping]] = ...) -> None: ...
    LEASE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    SKIP_CACHE_FIELD_NUMBER: _ClassVar[int]
    SHARED_WORKER_FIELD_NUMBER: _ClassVar[int]
    OPTION_FILES_FIELD_NUMBER: _ClassVar[int]
    INSTANCES_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    lease: str
    model: Artifact
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    dims: _containers.ScalarMap[str, int]
    options: _containers.ScalarMap[str, str]
    threads: int
    device: str
    timeout_s: float
    records: str
    skip_cache: bool
    shared_worker: str
    option_files: _containers.MessageMap[str, File]
    instances: int
    instance: int
    requests: _containers.RepeatedCompositeFieldContainer[InputSet]
    buckets: _containers.RepeatedCompositeFieldContainer[Bucket]
    padding: Padding
    def __init__(self, lease: _Optional[str] = ..., model: _Optional[_Union[Artifact, _Mapping]] = ..., inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., dims: _Optional[_Mapping[str, int]] = ..., options: _Optional[_Mapping[str, str]] = ..., threads: _Optional[int] = ..., device: _Optional[str] = ..., timeout_s: _Optional[float] = ..., records: _Optional[str] = ..., skip_cache: _Optional[bool] = ..., shared_worker: _Optional[str] = ..., option_files: _Optional[_Mapping[str, File]] = ..., instances: _Optional[int] = ..., instance: _Optional[int] = ..., requests: _Optional[_Iterable[_Union[InputSet, _Mapping]]] = ..., buckets: _Optional[_Iterable[_Union[Bucket, _Mapping]]] = ..., padding: _Optional[_Union[Padding, _Mapping]] = ...) -> None: ...

class Prepared(_message.Message):
    __slots__ = ("session", "options", "notes", "converter", "compile_s", "compile_cached", "transfer_ms", "first_run_ms", "threads", "cpuset", "inputs_sha256", "newly_cached", "schedules", "device", "experimental", "cannot_run", "any_shape", "simulates_int8", "fallbacks", "engine_threads", "free_sizes", "loads_slowly")
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SESSION_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    CONVERTER_FIELD_NUMBER: _ClassVar[int]
    COMPILE_S_FIELD_NUMBER: _ClassVar[int]
    COMPILE_CACHED_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_MS_FIELD_NUMBER: _ClassVar[int]
    FIRST_RUN_MS_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    CPUSET_FIELD_NUMBER: _ClassVar[int]
    INPUTS_SHA256_FIELD_NUMBER: _ClassVar[int]
    NEWLY_CACHED_FIELD_NUMBER: _ClassVar[int]
    SCHEDULES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    EXPERIMENTAL_FIELD_NUMBER: _ClassVar[int]
    CANNOT_RUN_FIELD_NUMBER: _ClassVar[int]
    ANY_SHAPE_FIELD_NUMBER: _ClassVar[int]
    SIMULATES_INT8_FIELD_NUMBER: _ClassVar[int]
    FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_THREADS_FIELD_NUMBER: _ClassVar[int]
    FREE_SIZES_FIELD_NUMBER: _ClassVar[int]
    LOADS_SLOWLY_FIELD_NUMBER: _ClassVar[int]
    session: str
    options: _containers.ScalarMap[str, str]
    notes: _containers.RepeatedScalarFieldContainer[str]
    converter: str
    compile_s: float
    compile_cached: bool
    transfer_ms: float
    first_run_ms: float
    threads: int
    cpuset: _containers.RepeatedScalarFieldContainer[int]
    inputs_sha256: str
    newly_cached: bool
    schedules: str
    device: str
    experimental: bool
    cannot_run: str
    any_shape: bool
    simulates_int8: bool
    fallbacks: _containers.RepeatedScalarFieldContainer[str]
    engine_threads: int
    free_sizes: bool
    loads_slowly: bool
    def __init__(self, session: _Optional[str] = ..., options: _Optional[_Mapping[str, str]] = ..., notes: _Optional[_Iterable[str]] = ..., converter: _Optional[str] = ..., compile_s: _Optional[float] = ..., compile_cached: _Optional[bool] = ..., transfer_ms: _Optional[float] = ..., first_run_ms: _Optional[float] = ..., threads: _Optional[int] = ..., cpuset: _Optional[_Iterable[int]] = ..., inputs_sha256: _Optional[str] = ..., newly_cached: _Optional[bool] = ..., schedules: _Optional[str] = ..., device: _Optional[str] = ..., experimental: _Optional[bool] = ..., cannot_run: _Optional[str] = ..., any_shape: _Optional[bool] = ..., simulates_int8: _Optional[bool] = ..., fallbacks: _Optional[_Iterable[str]] = ..., engine_threads: _Optional[int] = ..., free_sizes: _Optional[bool] = ..., loads_slowly: _Optional[bool] = ...) -> None: ...

class PrepareResponse(_message.Message):
    __slots__ = ("progress", "result", "failure")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    progress: Progress
    result: Prepared
    failure: Failure
    def __init__(self, progress: _Optional[_Union[Progress, _Mapping]] = ..., result: _Optional[_Union[Prepared, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class InferRequest(_message.Message):
    __slots__ = ("lease", "session", "inputs", "timeout_s", "last_run")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    LAST_RUN_FIELD_NUMBER: _ClassVar[int]
    lease: str
    session: str
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    timeout_s: float
    last_run: bool
    def __init__(self, lease: _Optional[str] = ..., session: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., timeout_s: _Optional[float] = ..., last_run: _Optional[bool] = ...) -> None: ...

class Inferred(_message.Message):
    __slots__ = ("outputs", "inputs_sha256")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_SHA256_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    inputs_sha256: str
    def __init__(self, outputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., inputs_sha256: _Optional[str] = ...) -> None: ...

class InferResponse(_message.Message):
    __slots__ = ("result", "failure")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    result: Inferred
    failure: Failure
    def __init__(self, result: _Optional[_Union[Inferred, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class MeasureRequest(_message.Message):
    __slots__ = ("lease", "session", "rounds", "samples", "calls_per_sample", "discard", "timeout_s", "inputs", "with_copies", "order", "collect_garbage")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    CALLS_PER_SAMPLE_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    WITH_COPIES_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    COLLECT_GARBAGE_FIELD_NUMBER: _ClassVar[int]
    lease: str
    session: str
    rounds: int
    samples: int
    calls_per_sample: int
    discard: int
    timeout_s: float
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    with_copies: bool
    order: _containers.RepeatedScalarFieldContainer[int]
    collect_garbage: bool
    def __init__(self, lease: _Optional[str] = ..., session: _Optional[str] = ..., rounds: _Optional[int] = ..., samples: _Optional[int] = ..., calls_per_sample: _Optional[int] = ..., discard: _Optional[int] = ..., timeout_s: _Optional[float] = ..., inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., with_copies: _Optional[bool] = ..., order: _Optional[_Iterable[int]] = ..., collect_garbage: _Optional[bool] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("duration_ms", "output_rms")
    DURATION_MS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_RMS_FIELD_NUMBER: _ClassVar[int]
    duration_ms: float
    output_rms: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, duration_ms: _Optional[float] = ..., output_rms: _Optional[_Iterable[float]] = ...) -> None: ...

class Round(_message.Message):
    __slots__ = ("samples_ms", "peak_rss_mb", "wall_s", "other_cpu_s", "stolen_cpu_s", "calls", "first_tokens_ms", "growth_mb")
    SAMPLES_MS_FIELD_NUMBER: _ClassVar[int]
    PEAK_RSS_MB_FIELD_NUMBER: _ClassVar[int]
    WALL_S_FIELD_NUMBER: _ClassVar[int]
    OTHER_CPU_S_FIELD_NUMBER: _ClassVar[int]
    STOLEN_CPU_S_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKENS_MS_FIELD_NUMBER: _ClassVar[int]
    GROWTH_MB_FIELD_NUMBER: _ClassVar[int]
    samples_ms: _containers.RepeatedScalarFieldContainer[float]
    peak_rss_mb: float
    wall_s: float
    other_cpu_s: float
    stolen_cpu_s: float
    calls: _containers.RepeatedCompositeFieldContainer[Call]
    first_tokens_ms: _containers.RepeatedScalarFieldContainer[float]
    growth_mb: float
    def __init__(self, samples_ms: _Optional[_Iterable[float]] = ..., peak_rss_mb: _Optional[float] = ..., wall_s: _Optional[float] = ..., other_cpu_s: _Optional[float] = ..., stolen_cpu_s: _Optional[float] = ..., calls: _Optional[_Iterable[_Union[Call, _Mapping]]] = ..., first_tokens_ms: _Optional[_Iterable[float]] = ..., growth_mb: _Optional[float] = ...) -> None: ...

class MeasureResponse(_message.Message):
    __slots__ = ("result", "failure")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    result: Round
    failure: Failure
    def __init__(self, result: _Optional[_Union[Round, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class ServeRequest(_message.Message):
    __slots__ = ("lease", "sessions", "input_sets", "calls", "discard", "arrivals_ms", "batch_size", "busy_ms", "timeout_s", "start", "unsampled")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    INPUT_SETS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    ARRIVALS_MS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    BUSY_MS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    UNSAMPLED_FIELD_NUMBER: _ClassVar[int]
    lease: str
    sessions: _containers.RepeatedScalarFieldContainer[str]
    input_sets: _containers.RepeatedCompositeFieldContainer[InputSet]
    calls: int
    discard: int
    arrivals_ms: _containers.RepeatedScalarFieldContainer[float]
    batch_size: int
    busy_ms: _containers.RepeatedScalarFieldContainer[float]
    timeout_s: float
    start: int
    unsampled: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, lease: _Optional[str] = ..., sessions: _Optional[_Iterable[str]] = ..., input_sets: _Optional[_Iterable[_Union[InputSet, _Mapping]]] = ..., calls: _Optional[int] = ..., discard: _Optional[int] = ..., arrivals_ms: _Optional[_Iterable[float]] = ..., batch_size: _Optional[int] = ..., busy_ms: _Optional[_Iterable[float]] = ..., timeout_s: _Optional[float] = ..., start: _Optional[int] = ..., unsampled: _Optional[_Iterable[int]] = ...) -> None: ...

class SampledOutputs(_message.Message):
    __slots__ = ("input_set", "outputs", "inputs_sha256")
    INPUT_SET_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_SHA256_FIELD_NUMBER: _ClassVar[int]
    input_set: int
    outputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    inputs_sha256: str
    def __init__(self, input_set: _Optional[int] = ..., outputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., inputs_sha256: _Optional[str] = ...) -> None: ...

class InstanceTimes(_message.Message):
    __slots__ = ("calls_ms", "requests", "latencies_ms", "end_ms", "checked", "sampled", "load")
    CALLS_MS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    LATENCIES_MS_FIELD_NUMBER: _ClassVar[int]
    END_MS_FIELD_NUMBER: _ClassVar[int]
    CHECKED_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    calls_ms: _containers.RepeatedScalarFieldContainer[float]
    requests: _containers.RepeatedScalarFieldContainer[int]
    latencies_ms: _containers.RepeatedScalarFieldContainer[float]
    end_ms: float
    checked: int
    sampled: _containers.RepeatedCompositeFieldContainer[SampledOutputs]
    load: Round
    def __init__(self, calls_ms: _Optional[_Iterable[float]] = ..., requests: _Optional[_Iterable[int]] = ..., latencies_ms: _Optional[_Iterable[float]] = ..., end_ms: _Optional[float] = ..., checked: _Optional[int] = ..., sampled: _Optional[_Iterable[_Union[SampledOutputs, _Mapping]]] = ..., load: _Optional[_Union[Round, _Mapping]] = ...) -> None: ...

class Served(_message.Message):
    __slots__ = ("instances",)
    INSTANCES_FIELD_NUMBER: _ClassVar[int]
    instances: _containers.RepeatedCompositeFieldContainer[InstanceTimes]
    def __init__(self, instances: _Optional[_Iterable[_Union[InstanceTimes, _Mapping]]] = ...) -> None: ...

class ServeResponse(_message.Message):
    __slots__ = ("result", "failure")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    result: Served
    failure: Failure
    def __init__(self, result: _Optional[_Union[Served, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class ProfileRequest(_message.Message):
    __slots__ = ("lease", "session", "runs", "timeout_s")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    lease: str
    session: str
    runs: int
    timeout_s: float
    def __init__(self, lease: _Optional[str] = ..., session: _Optional[str] = ..., runs: _Optional[int] = ..., timeout_s: _Optional[float] = ...) -> None: ...

class OperatorTime(_message.Message):
    __slots__ = ("name", "kind", "calls", "ms")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    MS_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    calls: float
    ms: float
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., calls: _Optional[float] = ..., ms: _Optional[float] = ...) -> None: ...

class Profiled(_message.Message):
    __slots__ = ("operators",)
    OPERATORS_FIELD_NUMBER: _ClassVar[int]
    operators: _containers.RepeatedCompositeFieldContainer[OperatorTime]
    def __init__(self, operators: _Optional[_Iterable[_Union[OperatorTime, _Mapping]]] = ...) -> None: ...

class ProfileResponse(_message.Message):
    __slots__ = ("result", "failure")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    result: Profiled
    failure: Failure
    def __init__(self, result: _Optional[_Union[Profiled, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class ExportRequest(_message.Message):
    __slots__ = ("lease", "session", "timeout_s", "option")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    OPTION_FIELD_NUMBER: _ClassVar[int]
    lease: str
    session: str
    timeout_s: float
    option: str
    def __init__(self, lease: _Optional[str] = ..., session: _Optional[str] = ..., timeout_s: _Optional[float] = ..., option: _Optional[str] = ...) -> None: ...

class ExportResponse(_message.Message):
    __slots__ = ("result", "failure")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    result: Artifact
    failure: Failure
    def __init__(self, result: _Optional[_Union[Artifact, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("lease", "sessions", "blobs", "end_lease")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    BLOBS_FIELD_NUMBER: _ClassVar[int]
    END_LEASE_FIELD_NUMBER: _ClassVar[int]
    lease: str
    sessions: _containers.RepeatedScalarFieldContainer[str]
    blobs: _containers.RepeatedScalarFieldContainer[str]
    end_lease: bool
    def __init__(self, lease: _Optional[str] = ..., sessions: _Optional[_Iterable[str]] = ..., blobs: _Optional[_Iterable[str]] = ..., end_lease: _Optional[bool] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
