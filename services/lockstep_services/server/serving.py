"""Runs the gRPC server around the servicer, with the token check, health, reflection and shutdown."""

import hmac
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from lockstep_proto import benchmark_pb2, benchmark_pb2_grpc
from lockstep_services.server.lease import LeaseManager
from lockstep_services.server.servicer import BenchmarkServicer
from lockstep_services.server.settings import Settings
from lockstep_services.server.templates import Templates

_SERVICE = benchmark_pb2.DESCRIPTOR.services_by_name["Benchmark"].full_name


class _RequireToken(grpc.ServerInterceptor):
    """Refuses every call that lacks the bearer token."""

    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if hmac.compare_digest(given.encode(), self._expected):
            return continuation(handler_call_details)

        def refuse(_requests: Any, context: grpc.ServicerContext) -> Any:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")

        return grpc.stream_stream_rpc_method_handler(refuse)


def _set_when_input_ends(stop: threading.Event) -> None:
    while os.read(0, 4096):
        pass
    stop.set()


def serve(
    settings: Settings,
    templates: Templates,
    address: str,
    token: str,
    tls: tuple[bytes, bytes] | None,
    *,
    one_lease: bool,
    tied: bool,
) -> None:
    """Serves until it is told to stop. `tls` holds the key and then the certificate."""
    leases = LeaseManager(settings.scratch, settings.cache, templates)
    server = grpc.server(
        ThreadPoolExecutor(max_workers=16),
        interceptors=[_RequireToken(token)],
        options=[("grpc.so_reuseport", 0)],
    )
    benchmark_pb2_grpc.add_BenchmarkServicer_to_server(BenchmarkServicer(settings, leases, templates), server)
    health_servicer = health.HealthServicer()
    health_servicer.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    reflection.enable_server_reflection([_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        port = (
            server.add_secure_port(address, grpc.ssl_server_credentials([tls]))
            if tls
            else server.add_insecure_port(address)
        )
    except RuntimeError:
        sys.exit(f"cannot listen on {address}: is the port in use, or the address another machine's?")

    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    if tied:
        threading.Thread(target=_set_when_input_ends, args=[stop], daemon=True).start()
    server.start()
    print(f"listening on grpc{'s' if tls else ''}://{address.rpartition(':')[0]}:{port}", flush=True)
    try:
        while not stop.wait(1.0):
            # Nobody else waits for a run's own service, so that run may read its data, or be paused, at length.
            if not one_lease:
                leases.end_if_expired()
            elif leases.ever_taken and not leases.held and not settings.is_kept:
                break
    finally:
        server.stop(grace=None)
        leases.end()
