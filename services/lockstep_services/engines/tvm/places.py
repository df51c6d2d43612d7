"""Where a library runs: in this process, or on a device behind TVM's RPC."""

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
_PATIENCE_S = 30
# TVM's AffinityMode for a phone's fast cores.
_BIG_CORES = 1


@dataclass(frozen=True)
class Address:
    route: str
    host: str
    port: int
    key: str
    patience_s: int

    def __str__(self) -> str:
        return f"{f'device {self.key!r} at ' if self.key else ''}the {self.route} {self.host}:{self.port}"


def address_for(job: Job) -> Address | None:
    options: Mapping[str, str] = job.options
    proxy = os.environ.get("TVM_IOS_RPC_PROXY_HOST")
    if proxy and options.get("target", "").startswith("ios") and not options.keys() & set(_ROUTES):
        options = {"proxy": proxy if ":" in proxy else f"{proxy}:{_IOS_PROXY_PORT}", "key": _IOS_KEY, **options}
    for route in _ROUTES:
        if route in options:
            host, _, port = options[route].rpartition(":")
            patience_s = int(options.get("device-timeout", _PATIENCE_S))
            return Address(route, host.strip("[]"), int(port), options.get("key", ""), patience_s)
    return None


def _within(seconds: float, action: Callable[[], _T]) -> _T:
    """TVM's RPC calls wait for ever. The thread is left behind, to end with the worker."""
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


def _connect(address: Address) -> Any:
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
        return _within(address.patience_s, connect)
    except TimeoutError:
        raise Unavailable(f"{address} is missing or busy: no answer within {address.patience_s} s{known}") from None
    except (OSError, RuntimeError) as error:
        raise Unavailable(f"cannot reach {address}: {last_line(error)}") from error


class Place:
    def __init__(self, address: Address | None, accelerator: str, threads: int) -> None:
        self.address = address
        self.threads = threads
        self._session = address and _connect(address)
        self._uploads = 0
        kind = accelerator if accelerator in ("cuda", "metal") else "cpu"
        self.devices = [(self._session or tvm).device(name, 0) for name in dict.fromkeys((kind, "cpu"))]
        self.device = self.devices[0]
        with self.failures():
            if kind != "cpu" and not self.device.exist:
                raise Unavailable(f"{address or 'this machine'} has no {kind} device that TVM can use")
            if self._session:
                self._session.get_function("runtime.config_threadpool")(_BIG_CORES, threads)
                self.threads = int(self._session.get_function("runtime.NumThreads")())

    @contextlib.contextmanager
    def failures(self) -> Iterator[None]:
        """Tells a device that has gone from a model that fails on it."""
        try:
            yield
        except Exception as error:
            if self._session and not isinstance(error, Unavailable) and not self._answers():
                raise Unavailable(
                    f"{self.address} has vanished: it was switched off, or the model crashed it"
                ) from error
            raise

    def _answers(self) -> bool:
        session: Any = self._session
        try:
            _within(3, lambda: session.get_function("runtime.NumThreads"))
        except Exception:
            return False
        return True

    def load(self, library: Path) -> Any:
        if not self._session:
            return tvm.runtime.load_module(str(library))
        # A device that has opened one file would not open another of the same name.
        self._uploads += 1
        name = f"lockstep{self._uploads}{library.suffix}"
        self._session.upload(str(library), name)
        return self._session.load_module(name)

    def tensor(self, array: Array) -> Any:
        return tvm.runtime.tensor(array, self.device)
