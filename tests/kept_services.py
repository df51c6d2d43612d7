"""Keeps local services from one test to the next, since importing an engine takes longer than most tests."""

import contextlib
import threading
from collections import defaultdict

import grpc

from channels import channel_to
from lockstep._runtime.launchers.listening import ListenSettings
from lockstep._runtime.launchers.local import LocalLauncher
from lockstep_common.host import describe_host
from lockstep_proto import benchmark_pb2 as pb
from lockstep_proto import benchmark_pb2_grpc
from support import TOKEN

_start = LocalLauncher.start
# Of each engine, this many wait for the next test.
_MOST_IDLE = 3


def _is_free(service):
    """Says whether it still answers, and has been given back its lease."""
    with contextlib.suppress(grpc.RpcError), channel_to(service.address) as channel:
        stub = benchmark_pb2_grpc.BenchmarkStub(channel)
        if lease := stub.Lease(pb.LeaseRequest(), timeout=2).lease:
            return bool(stub.Release(pb.ReleaseRequest(lease=lease, end_lease=True), timeout=10))
    return False


class _Lent:
    def __init__(self, service, give_back):
        self._service, self.stop = service, give_back

    def __getattr__(self, name):
        return getattr(self._service, name)


class KeptServices:
    def __init__(self):
        self._idle = defaultdict(list)
        self._lock = threading.Lock()

    def start(self, launcher, backend, built, arguments, listening):
        """Stands in for `LocalLauncher.start`. Each backend of a run still has a real service to itself."""
        if "--one-lease" not in arguments or not backend.is_pinned or backend.gpu:
            return _start(launcher, backend, built, arguments, listening)
        with self._lock:
            idle = self._idle[backend.engine.folder, built]
            service = idle.pop() if idle else None
        preload = f"--preload={describe_host()['cores']}"
        service = service or _start(launcher, backend, built, [preload], ListenSettings(token=TOKEN))

        def give_back():
            if len(idle) < _MOST_IDLE and not service.how_it_ended(0) and _is_free(service):
                idle.append(service)
            else:
                service.stop()

        return _Lent(service, give_back)

    def stop(self):
        for idle in self._idle.values():
            while idle:
                idle.pop().stop()
