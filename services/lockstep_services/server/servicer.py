"""Implements the Benchmark service's methods. They check requests and move files, and workers do the rest."""

import contextlib
import functools
import itertools
import re
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message import Message

from lockstep_common.host import available_mb, describe_host
from lockstep_common.topology import cpus_for, cpuset
from lockstep_proto import PROTOCOL_VERSION, benchmark_pb2_grpc
from lockstep_proto import benchmark_pb2 as pb
from lockstep_proto._blobs import read_chunks
from lockstep_services.server.compile_cache import cache_folder
from lockstep_services.server.files import tensor_files, write_artifact, write_option_files
from lockstep_services.server.instances import serve_turn
from lockstep_services.server.lease import LEASE_SECONDS, HeldLease, LeaseManager, NotFound
from lockstep_services.server.preparing import prepare
from lockstep_services.server.settings import Settings
from lockstep_services.server.spawning import list_packages
from lockstep_services.server.templates import Template, Templates
from lockstep_services.server.worker_process import WorkerProcess, time_limit
from lockstep_services.worker import messages

# Describe waits this long for the engine to be imported.
_IMPORT_WAIT_S = 2.0
_Context = grpc.ServicerContext
_Method = TypeVar("_Method", bound=Callable[..., object])
_Response = TypeVar("_Response", bound=Message)


@contextlib.contextmanager
def _errors_as_statuses(context: _Context) -> Iterator[None]:
    try:
        yield
    except NotFound as error:
        context.abort(grpc.StatusCode.NOT_FOUND, str(error))
    except ValueError as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1000])
    except OSError as error:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error)[:1000])


def _uploaded_chunks(first: pb.UploadRequest, rest: Iterator[pb.UploadRequest]) -> Iterator[bytes]:
    """Raises grpc.RpcError if the client cancels."""
    yield from (request.data for request in itertools.chain([first], rest))
    # A cancelled stream first ends like a whole one. Only the next read tells the two apart.
    next(rest, None)


def _in_thread_pool(pool: ThreadPoolExecutor) -> Callable[[_Method], _Method]:
    """Gives a method threads that other kinds of call cannot use up."""

    def assign(method: _Method) -> _Method:
        method.experimental_thread_pool = pool  # type: ignore[attr-defined]
        return method

    return assign


_lease_call, _transfer_call, _worker_call = (_in_thread_pool(ThreadPoolExecutor(count)) for count in (4, 64, 16))


def _call_worker(
    lease: HeldLease, session: str, command: messages.Command, timeout_s: float, context: _Context
) -> Iterator[messages.Event]:
    """Sends a command to a worker and yields its events. A client that hangs up meanwhile loses the session."""
    worker = lease.worker(session)
    answered = threading.Event()

    def end_if_abandoned() -> None:
        if not answered.is_set():
            lease.end_session(session)

    context.add_callback(end_if_abandoned)
    with lease.worker_lock:
        for event in worker.call(command, timeout_s):
            if "progress" in event:
                yield event
    # A model that cannot be exported or profiled can still run.
    is_harmless = worker.is_alive and (
        isinstance(command, messages.Export | messages.Profile) or worker.shared_setup is not None
    )
    if "failure" in event and not is_harmless:
        lease.end_session(session)
    answered.set()
    yield event


def _to_protobuf(event: messages.Event, response: _Response) -> _Response:
    return ParseDict(dict(event), response)


class BenchmarkServicer(benchmark_pb2_grpc.BenchmarkServicer):
    """Serves one engine. benchmark.proto documents each method."""

    def __init__(self, settings: Settings, leases: LeaseManager, templates: Templates) -> None:
        self._templates = templates
        self._settings = settings
        self._leases = leases
        self._id = secrets.token_hex(8)
        self._engine = settings.engine
        self._packages = ThreadPoolExecutor(1).submit(list_packages, settings)

    def Describe(self, request: pb.DescribeRequest, context: _Context) -> pb.DescribeResponse:
        with _errors_as_statuses(context):
            packages = self._packages.result()
        gpu_package = self._engine.gpu.package if self._engine.gpu else None
        return pb.DescribeResponse(
            protocol_version=PROTOCOL_VERSION,
            engine=self._engine.name,
            version=packages.get(gpu_package or "") or packages.get(self._engine.package, ""),
            options=self._settings.options,
            packages=packages,
            host=pb.Host(**describe_host()),
            formats=list(self._engine.formats),
            service_id=self._id,
            scenarios=["throughput", "generate", "requests"],
            fixed_shapes=self._engine.fixed_shapes,
            available_mb=available_mb(),
            reads_paths=self._settings.reads_paths,
            importing=not self._templates.are_idle(_IMPORT_WAIT_S),
        )

    @_lease_call
    def Lease(self, request: pb.LeaseRequest, context: _Context) -> pb.LeaseResponse:
        with _errors_as_statuses(context):
            lease = self._leases.renew(request.lease) if request.lease else self._leases.take()
        return pb.LeaseResponse(lease=lease.id if lease else "", expires_in_s=LEASE_SECONDS)

    @_transfer_call
    def Upload(self, request_iterator: Iterator[pb.UploadRequest], context: _Context) -> pb.UploadResponse:
        with _errors_as_statuses(context):
            first = next(request_iterator, pb.UploadRequest())
            if first.path and not self._settings.reads_paths:
                raise ValueError("this service reads no paths: send the data")
            if first.path:
                self._leases.renew(first.lease).store_file(Path(first.path), first.sha256)
                return pb.UploadResponse(sha256=first.sha256)
            chunks = _uploaded_chunks(first, request_iterator)
            return pb.UploadResponse(sha256=self._leases.renew(first.lease).store(chunks, first.sha256))

    @_transfer_call
    def Download(self, request: pb.DownloadRequest, context: _Context) -> Iterator[pb.DownloadResponse]:
        with _errors_as_statuses(context):
            for chunk in read_chunks(self._leases.renew(request.lease).blob(request.sha256)):
                yield pb.DownloadResponse(data=chunk)

    @_worker_call
    def Transform(self, request: pb.TransformRequest, context: _Context) -> Iterator[pb.TransformResponse]:
        with _errors_as_statuses(context):
            lease = self._renew_lease(request)
            if request.name not in (*self._engine.transforms, "try_export"):
                raise ValueError(f"{self._engine.name} has no transform {request.name!r}")
            session, source = self._spawn(lease, request.source, cpuset())
            command = messages.Transform(
                name=request.name,
                source=source,
                format=request.source.format,
                settings=dict(request.source.settings),
                options=dict(request.options),
                blobs=str(lease.blobs),
            )
            try:
                for event in _call_worker(lease, session, command, request.timeout_s, context):
                    yield _to_protobuf(event, pb.TransformResponse())
            finally:
                lease.end_session(session)

    @_worker_call
    def Prepare(self, request: pb.PrepareRequest, context: _Context) -> Iterator[pb.PrepareResponse]:
        with _errors_as_statuses(context):
            lease = self._renew_lease(request)
            formats = ["onnx", *self._engine.formats]
            for kind in {request.model.format, *(one.model.format for one in request.buckets)} - {*formats}:
                raise ValueError(f"the model's format must be {' or '.join(formats)}, not {kind!r}")
            if request.threads < 0:
                raise ValueError("threads must not be negative")
            if not 0 <= request.instance < max(request.instances, 1):
                raise ValueError("instance must be from 0 to instances - 1")
            if not re.fullmatch(r"(cpu|cuda(:[0-9]{1,4})?)?", request.device):
                raise ValueError(f"the device is cpu, cuda or cuda:N, not {request.device!r}")
            threads = request.threads or describe_host()["cores"]
            options, device = self._options(request.options), request.device or "cpu"
            if (kind := device.partition(":")[0]) not in self._engine.devices:
                message = f"{self._engine.name} does not run on {kind}, only on {' and '.join(self._engine.devices)}"
                yield pb.PrepareResponse(failure=pb.Failure(kind=pb.Failure.KIND_UNAVAILABLE, message=message))
                return
            inputs, records = tensor_files(lease, request.inputs), request.records and str(lease.blob(request.records))
            # Shared workers are not timed, and would otherwise crowd onto the same CPUs.
            cpus = cpuset() if request.shared_worker else sorted(cpus_for(threads))
            if request.instances:
                whole = cpus_for(threads * request.instances)
                cpus = sorted({whole[(request.instance * threads + one) % len(whole)] for one in range(threads)})
            setup = (options, threads, device) if request.shared_worker else None
            if setup and (worker := lease.shared_worker(request.shared_worker, setup)):
                session = request.shared_worker
                model = write_artifact(lease, request.model, Path(tempfile.mkdtemp(dir=worker.folder)))
            else:
                # CUDA does not survive a fork. A shared worker compiles too, so it needs the compiler's imports.
                compiles = bool(setup and self._engine.compiler_preload)
                template = (
                    self._template(lease, threads, request.timeout_s, compiles=compiles) if device == "cpu" else None
                )
                session, model = self._spawn(lease, request.model, cpus, request.shared_worker, template)
                lease.worker(session).shared_setup = setup
            scratch = Path(tempfile.mkdtemp(dir=lease.worker(session).folder))
            buckets = [
                self._bucket(lease, request, one, model, scratch / str(number), options, threads)
                for number, one in enumerate(request.buckets)
            ]
            command = messages.Prepare(
                model=model,
                format=request.model.format,
                settings=dict(request.model.settings),
                inputs=inputs,
                dims=dict(request.dims),
                options=options,
                option_files=write_option_files(lease, request.option_files, scratch / "options"),
                threads=threads,
                device=device,
                records=records,
                cache=str(self._cache(request, request, scratch, options, threads)),
                cpus=cpus if request.instances else [],
                requests=[tensor_files(lease, one.inputs) for one in request.requests],
                buckets=buckets,
                padding=MessageToDict(
                    request.padding, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
                ),
                may_compile=bool(setup) or not self._engine.compiler_preload,
            )
            call = functools.partial(
                _call_worker, lease, timeout_s=request.timeout_s * max(len(buckets), 1), context=context
            )
            start_compiler = functools.partial(self._start_compiler, lease, threads, cpus, request.timeout_s)
            for event in prepare(lease, session, command, call, start_compiler):
                response = _to_protobuf(event, pb.PrepareResponse())
                if "result" in event:
                    response.result.MergeFrom(pb.Prepared(session=session, threads=threads, cpuset=cpus))
                    response.result.newly_cached &= not request.skip_cache
                    lease.has_cached |= response.result.newly_cached
                yield response

    @_worker_call
    def Infer(self, request: pb.InferRequest, context: _Context) -> pb.InferResponse:
        with _errors_as_statuses(context):
            lease = self._renew_lease(request)
            inputs, blobs = tensor_files(lease, request.inputs), str(lease.blobs)
            command = messages.FetchOutputs(blobs) if request.last_run else messages.Infer(inputs, blobs)
            *_, event = _call_worker(lease, request.session, command, request.timeout_s, context)
            return _to_protobuf(event, pb.InferResponse())

    @_worker_call
    def Measure(self, request: pb.MeasureRequest, context: _Context) -> Iterator[pb.MeasureResponse]:
        with _errors_as_statuses(context):
            if min(request.rounds, request.samples, request.calls_per_sample, request.discard) < 0:
                raise ValueError("counts must not be negative")
            if request.order and len(request.order) != request.discard + (request.samples or 1):
                raise ValueError("order needs an index for each sample, including the discarded ones")
            for _ in range(request.rounds or 1):
                lease = self._renew_lease(request)
                command = messages.Measure(
                    inputs=tensor_files(lease, request.inputs),
                    samples=request.samples or 1,
                    calls_per_sample=request.calls_per_sample or 1,
                    discard=request.discard,
                    with_copies=request.with_copies,
                    order=[*request.order],
                    collect_garbage=request.collect_garbage,
                )
                *_, event = _call_worker(lease, request.session, command, request.timeout_s, context)
                yield _to_protobuf(event, pb.MeasureResponse())
                if "failure" in event:
                    return

    @_worker_call
    def Serve(self, request: pb.ServeRequest, context: _Context) -> pb.ServeResponse:
        with _errors_as_statuses(context):
            lease = self._renew_lease(request)
            input_sets = [tensor_files(lease, one.inputs) for one in request.input_sets]
            return serve_turn(lease, request, input_sets, context)

    @_worker_call
    def Profile(self, request: pb.ProfileRequest, context: _Context) -> pb.ProfileResponse:
        with _errors_as_statuses(context):
            lease, command = self._renew_lease(request), messages.Profile(max(request.runs, 1))
            *_, event = _call_worker(lease, request.session, command, request.timeout_s, context)
            return _to_protobuf(event, pb.ProfileResponse())

    @_worker_call
    def Export(self, request: pb.ExportRequest, context: _Context) -> pb.ExportResponse:
        with _errors_as_statuses(context):
            lease = self._renew_lease(request)
            command = messages.Export(request.option, str(lease.blobs))
            *_, event = _call_worker(lease, request.session, command, request.timeout_s, context)
            return _to_protobuf(event, pb.ExportResponse())

    @_lease_call
    def Release(self, request: pb.ReleaseRequest, context: _Context) -> pb.ReleaseResponse:
        with _errors_as_statuses(context):
            lease = self._leases.renew(request.lease)
            for session in request.sessions:
                lease.end_session(session)
            for sha256 in request.blobs:
                with contextlib.suppress(NotFound):
                    lease.blob(sha256).unlink()
            if request.end_lease:
                self._leases.end()
        return pb.ReleaseResponse()

    def _renew_lease(self, request: Any) -> HeldLease:
        """Renews the lease of a request that a worker is to answer, and checks its timeout."""
        if not request.timeout_s >= 0:
            raise ValueError(f"timeout_s must be 0 or more, not {request.timeout_s}")
        return self._leases.renew(request.lease)

    def _template(self, lease: HeldLease, threads: int, timeout_s: float, *, compiles: bool = False) -> Template | None:
        with lease.worker_lock:
            return self._templates.ready(threads, time_limit(timeout_s), compiles=compiles)

    def _start_compiler(self, lease: HeldLease, threads: int, cpus: list[int], timeout_s: float) -> str:
        template, folder = (
            self._template(lease, threads, timeout_s, compiles=True),
            Path(tempfile.mkdtemp(dir=lease.folder)),
        )
        return lease.add_session(WorkerProcess(self._settings, folder, cpus, template))

    def _spawn(
        self, lease: HeldLease, artifact: pb.Artifact, cpus: list[int], name: str = "", template: Template | None = None
    ) -> tuple[str, str]:
        """Starts a worker for an artifact, and returns its session and the path of the artifact's first file."""
        folder = Path(tempfile.mkdtemp(dir=lease.folder))
        path = write_artifact(lease, artifact, folder / "artifact")
        return lease.add_session(WorkerProcess(self._settings, folder, cpus, template), name), path

    def _options(self, requested: Mapping[str, str]) -> dict[str, str]:
        """Returns the service's options overridden by the request's. Raises ValueError for an invalid one."""
        options = {**self._settings.options, **requested}
        for name, value in options.items():
            if not (option := self._engine.option(name)):
                raise ValueError(f"unknown option {name!r}; this engine has: {', '.join(self._engine.options)}")
            if option.type == "flag" and value not in ("true", "false"):
                raise ValueError(f"the option {name} is true or false, not {value!r}")
        return options

    def _bucket(
        self,
        lease: HeldLease,
        request: pb.PrepareRequest,
        bucket: pb.Bucket,
        main_model: str,
        folder: Path,
        options: Mapping[str, str],
        threads: int,
    ) -> messages.Bucket:
        return {
            "model": main_model
            if bucket.model == request.model
            else write_artifact(lease, bucket.model, folder / "model"),
            "format": bucket.model.format,
            "settings": dict(bucket.model.settings),
            "inputs": tensor_files(lease, bucket.inputs),
            "dims": dict(bucket.dims),
            "cache": str(self._cache(request, bucket, folder, options, threads)),
        }

    def _cache(
        self,
        request: pb.PrepareRequest,
        build: pb.PrepareRequest | pb.Bucket,
        scratch: Path,
        options: Mapping[str, str],
        threads: int,
    ) -> Path:
        if request.skip_cache:
            return scratch / "cache"
        return cache_folder(self._settings, self._packages.result(), request, build, options, threads)
