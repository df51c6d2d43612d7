"""Has several workers take one turn under load together."""

import itertools
import math
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import grpc
from google.protobuf.json_format import ParseDict

from lockstep_proto import benchmark_pb2 as pb
from lockstep_services.server.lease import HeldLease
from lockstep_services.worker import messages


def _check(request: pb.ServeRequest) -> None:
    if not request.sessions or len({*request.sessions}) < len(request.sessions):
        raise ValueError("name each session once, and at least one")
    if min(request.calls, request.discard, request.batch_size, request.start) < 0:
        raise ValueError("counts must not be negative")
    is_finite = all(map(math.isfinite, [*request.arrivals_ms, *request.busy_ms]))
    if not is_finite or any(one > later for one, later in itertools.pairwise(request.arrivals_ms)):
        raise ValueError("the times must be finite, and the arrivals in rising order")


def serve_turn(
    lease: HeldLease,
    request: pb.ServeRequest,
    input_sets: list[list[messages.TensorFile]],
    context: grpc.ServicerContext,
) -> pb.ServeResponse:
    """If one instance fails, or the client hangs up, all of them end, since the others may be waiting for it."""
    _check(request)
    workers, answered = [*map(lease.worker, request.sessions)], threading.Event()

    def end_unless_answered() -> None:
        for session in () if answered.is_set() else request.sessions:
            lease.end_session(session)

    def call(number: int, queue: Path) -> messages.Event:
        command = messages.Serve(
            input_sets=input_sets,
            queue=str(queue),
            instance=number,
            instances=len(workers),
            calls=request.calls or 1,
            discard=request.discard,
            arrivals_ms=[*request.arrivals_ms],
            batch_size=request.batch_size or 1,
            busy_ms=request.busy_ms[number] if number < len(request.busy_ms) else 0,
            start=request.start,
            unsampled=[*request.unsampled],
            blobs=str(lease.blobs),
        )
        *_, event = workers[number].call(command, request.timeout_s)
        return event

    context.add_callback(end_unless_answered)
    with (
        lease.worker_lock,
        tempfile.TemporaryDirectory(dir=lease.folder) as folder,
        ThreadPoolExecutor(len(workers)) as threads,
    ):
        calls = [threads.submit(call, number, Path(folder, "queue")) for number in range(len(workers))]
        for event in (one.result() for one in as_completed(calls)):
            if "failure" in event:
                end_unless_answered()
                return ParseDict(dict(event), pb.ServeResponse())
    answered.set()
    return ParseDict({"result": {"instances": [one.result()["result"] for one in calls]}}, pb.ServeResponse())
