"""Opens the device that a library runs on, in this process or behind TVM's RPC."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import tvm
from tvm import rpc

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import Job, Unavailable, last_line

_T = TypeVar("_T")

_ROUTES = ("tracker", "proxy", "server")
_IOS_PROXY_PORT = 9090
_IOS_KEY = "iphone"
_DEVICE_TIMEOUT_S = 30
# This is TVM's AffinityMode for a phone's fast cores.
_BIG_CORES = 1


@dataclass(frozen=True)
class RpcAddress:
    """Says how to reach a remote device: through a tracker, through a proxy, or at its own server."""

    route: str
    host: str
    port: int
    key: str
    timeout_s: int

    def __str__(self) -> str:
        return f"{f'device {self.key!r} at ' if self.key else ''}the {self.route} {self.host}:{self.port}"


def address_for(job: Job) -> RpcAddress | None:
    options: Mapping[str, str] = job.options
    proxy = os.environ.get("TVM_IOS_RPC_PROXY_HOST")
    if proxy and options.get("target", "").startswith("ios") and not options.keys() & set(_ROUTES):
        options = {"proxy": proxy if ":" in proxy else f"{proxy}:{_IOS_PROXY_PORT}", "key": _IOS_KEY, **options}
    for route in _ROUTES:
        if route in options:
            host, _, port = options[route].rpartition(":")
            timeout_s = int(options.get("device-timeout", _DEVICE_TIMEOUT_S))
            return RpcAddress(route, host.strip("[]"), int(port), options.get("key", ""), timeout_s)
    return None


def _call_with_timeout(seconds: float, action: Callable[[], _T]) -> _T:
    """Calls `action` in a thread, since TVM's RPC calls wait for ever. A thread that times out ends with the worker."""
    outcome: list[Any] = []

    def act() -> None:
        try:
            outcome.append(action())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=act, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome:
        raise TimeoutError
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    result: _T = outcome[0]
    return result


def _connect(address: RpcAddress) -> Any:
    known = ""

    def connect() -> Any:
        nonlocal known
        if address.route != "tracker":
            return rpc.connect(address.host, address.port, address.key)
        # TVM would retry a closed port for a minute.
        socket.create_connection((address.host, address.port)).close()
        tracker = rpc.connect_tracker(address.host, address.port)
        keys = sorted({server["key"].partition(":")[2] for server in tracker.summary()["server_info"]})
        known = f"; the tracker knows {', '.join(keys) or 'no device'}"
        return tracker.request(address.key)

    try:
        return _call_with_timeout(address.timeout_s, connect)
    except TimeoutError:
        raise Unavailable(f"{address} is missing or busy: no answer within {address.timeout_s} s{known}") from None
    except (OSError, RuntimeError) as error:
        raise Unavailable(f"cannot reach {address}: {last_line(error)}") from error


def size_thread_pool(threads: int, function_named: Callable[[str], Any]) -> int:
    """Returns the threads that the pool then has. Left alone, it has one for each CPU of the highest top frequency."""
    function_named("runtime.config_threadpool")(_BIG_CORES, threads)
    return int(function_named("runtime.NumThreads")())


class DeviceSession:
    """Loads libraries and tensors onto a local device, or onto a remote one if it is given an address."""

    def __init__(self, address: RpcAddress | None, accelerator: str, threads: int) -> None:
        self.address = address
        self._rpc = address and _connect(address)
        self._uploads = 0
        kind = accelerator if accelerator in ("cuda", "metal") else "cpu"
        self.devices = [(self._rpc or tvm).device(name, 0) for name in dict.fromkeys((kind, "cpu"))]
        self.device = self.devices[0]
        with self.detect_disconnect():
            if kind != "cpu" and not self.device.exist:
                raise Unavailable(f"{address or 'this machine'} has no {kind} device that TVM can use")
            self.threads = size_thread_pool(threads, self._rpc.get_function if self._rpc else tvm.get_global_func)

    @contextlib.contextmanager
    def detect_disconnect(self) -> Iterator[None]:
        """Turns an error into `Unavailable` if the device has gone, and leaves a model's own failure as it is."""
        try:
            yield
        except Exception as error:
            if self._rpc and not isinstance(error, Unavailable) and not self._is_responsive():
                raise Unavailable(
                    f"{self.address} has vanished: it was switched off, or the model crashed it"
                ) from error
            raise

    def _is_responsive(self) -> bool:
        session: Any = self._rpc
        try:
            _call_with_timeout(3, lambda: session.get_function("runtime.NumThreads"))
        except Exception:
            return False
        return True

    def load(self, library: Path) -> Any:
        if not self._rpc:
            return tvm.runtime.load_module(str(library))
        # A device that has opened one file would not open another of the same name.
        self._uploads += 1
        name = f"lockstep{self._uploads}{library.suffix}"
        self._rpc.upload(str(library), name)
        return self._rpc.load_module(name)

    def tensor(self, array: Array) -> Any:
        return tvm.runtime.tensor(array, self.device)
