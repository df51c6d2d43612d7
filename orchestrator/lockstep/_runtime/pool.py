"""Builds a run's services before anything is timed, starts them on demand, and stops them all at the end."""

from __future__ import annotations

import contextlib
import copy
import functools
import secrets
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec, RunSettings
from lockstep._engines.backends import Backend
from lockstep._engines.gpu_support import why_no_gpu
from lockstep._engines.wheels import keep_copy
from lockstep._runtime.environments.parallel import in_background
from lockstep._runtime.keeper import active_keeper
from lockstep._runtime.launchers.choice import Launcher, choose_launcher
from lockstep._runtime.launchers.listening import ListenSettings, token_setting
from lockstep_common.gpus import gpus
from lockstep_common.host import describe_host
from lockstep_common.topology import cpuset

# Services are started before gRPC and NumPy are imported.
if TYPE_CHECKING:
    from lockstep._runtime.client import Client
    from lockstep._runtime.endpoints import Endpoint

    _Outcomes = dict[tuple[str, str], Client | BackendFailure]


@dataclass
class _Remote:
    address: str
    token: str
    image_id: str | None = None
    patience_s: float = 3.0

    def how_it_ended(self, wait_s: float) -> None:
        time.sleep(min(wait_s, 0.1))

    def why_silent(self) -> str:
        return ""

    def stop(self) -> None:
        """Does nothing, since someone else has started it."""


def _key(backend: Backend) -> tuple[str, str]:
    # One lease covers all backends at an address: a second would wait for the first for ever.
    return (backend.text, backend.label if backend.engine else "")


def _build_key(backend: Backend) -> object:
    return backend.text, backend.wheel, backend.adapter_wheel, backend.gpu, str(backend.recorded)


def expected_threads(spec: CaseSpec) -> int:
    """Returns the threads that the case will use, unless one of its services turns out to have fewer cores."""
    return spec.timing.threads or int(describe_host()["cores"])


class ServicePool:
    def __init__(self, settings: RunSettings, progress: Progress) -> None:
        self._launcher_name, self._timeout_s, self.progress = settings.launcher, settings.timeout_s, progress
        self._built: dict[object, str | BackendFailure] = {}
        self._endpoints: dict[tuple[str, str], Endpoint] = {}
        self._clients: dict[tuple[str, str], Client] = {}
        self._helpers: set[tuple[str, str]] = set()
        self._keeper = active_keeper()
        # These services go back to the keeper, each under its key there.
        self._borrowed: dict[tuple[str, str], Hashable] = {}

    @functools.cached_property
    def launcher(self) -> Launcher:
        known = self._keeper.launchers if self._keeper else {}
        if self._launcher_name not in known:
            known[self._launcher_name] = choose_launcher(self._launcher_name, self.progress)
        return known[self._launcher_name]

    @functools.cached_property
    def _local(self) -> Launcher:
        return choose_launcher("local", self.progress)

    def apart(self) -> ServicePool:
        """Returns a pool for another thread, which knows what has been built and starts services of its own."""
        other = copy.copy(self)
        other._endpoints, other._clients, other._borrowed = {}, {}, {}
        return other

    def _launcher_for(self, backend: Backend) -> Launcher:
        if backend.needs_host and self._launcher_name == "docker":
            raise UsageError(f"backend {backend.text!r} needs this machine's network and tools: use --launcher local")
        return self._local if backend.needs_host else self.launcher

    def launcher_name(self, backend: Backend) -> str:
        return self._launcher_for(backend).name if backend.engine else "remote"

    def _unbuilt(self, backends: Sequence[Backend]) -> Iterator[Backend]:
        for backend in backends:
            if backend.engine and _build_key(backend) not in self._built:
                # Both are known before a download of several GB.
                if (device := "cuda" if backend.gpu else "cpu") not in backend.engine.devices:
                    self._built[_build_key(backend)] = BackendFailure(
                        "unsupported", f"it does not run on {device}", cause="platform"
                    )
                elif backend.gpu and (reason := why_no_gpu(backend, gpus())):
                    self._built[_build_key(backend)] = BackendFailure("unavailable", reason)
                else:
                    yield backend

    def are_built(self, backends: Sequence[Backend]) -> bool:
        """Raises UsageError for a version or an image that does not exist."""
        answers = []
        for backend in self._unbuilt(backends):
            try:
                answers.append(self._launcher_for(backend).is_built(backend))
            except BackendFailure as failure:
                self._built[_build_key(backend)] = failure
        return all(answers)

    def build(self, backends: Sequence[Backend]) -> None:
        with self.building(backends):
            pass

    def building(self, backends: Sequence[Backend]) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Builds while a block runs, which must time nothing. The block is given a function that cancels it."""

        def build(launcher: Launcher, backend: Backend) -> None:
            if wheel := backend.wheel or backend.adapter_wheel:
                keep_copy(wheel)
            try:
                self._built[_build_key(backend)] = launcher.build(backend)
            except BackendFailure as failure:
                self._built[_build_key(backend)] = failure

        distinct = {_build_key(backend): backend for backend in self._unbuilt(backends)}
        return in_background([functools.partial(build, self._launcher_for(one), one) for one in distinct.values()])

    def launch(self, backends: Sequence[Backend], threads: int = 0) -> None:
        """Starts what does not run yet, without waiting for it. Stops what has broken or is no longer needed.

        With `threads`, new services import their engines at once for that many threads, and `connect` waits for that.
        """
        self.build(backends)
        needed = {_key(backend) for backend in backends} | self._helpers
        self._stop([k for k in self._endpoints if k not in needed or (k in self._clients and self._clients[k].broken)])

        def start(backend: Backend) -> None:
            with contextlib.suppress(BackendFailure):  # `connect` meets the failure again, and reports it.
                self._endpoint(backend, threads)

        # Docker takes some tenths of a second to start each container.
        with ThreadPoolExecutor() as pool:
            list(pool.map(start, {_key(one): one for one in backends if _key(one) not in self._endpoints}.values()))

    def client_for(self, backend: Backend) -> Client:
        """Stops the other services. Raises BackendFailure if this one does not answer."""
        [client] = self.connect([backend])
        if isinstance(client, BackendFailure):
            raise client
        return client

    def helper(self, backend: Backend) -> Client:
        """Starts a service beside the others, which then stays. Raises BackendFailure if it does not answer."""
        self.build([backend])
        self._helpers.add(key := _key(backend))
        self._stop([key] if key in self._clients and self._clients[key].broken else [])
        try:
            return self._leased(backend, self._client(backend))
        except BackendFailure:
            self._stop([key])
            raise

    def dismiss(self, backend: Backend) -> None:
        """Lets the next launch stop a helper, unless that launch needs it."""
        self._helpers.discard(_key(backend))

    def connect(self, backends: Sequence[Backend], threads: int = 0) -> list[Client | BackendFailure]:
        self.launch(backends, threads)
        outcomes: _Outcomes = {}
        # Our own services come first, so that they are not kept waiting behind a remote one.
        for backend in filter(lambda backend: backend.engine, backends):
            with self._noting_failure(backend, outcomes):
                outcomes[_key(backend)] = self._leased(backend, self._client(backend))
        self._connect_remote([backend for backend in backends if not backend.engine], outcomes)
        return [outcomes[_key(backend)] for backend in backends]

    def _connect_remote(self, backends: Sequence[Backend], outcomes: _Outcomes) -> None:
        """Every client takes its leases in one order, and holds none out of turn, so no two can deadlock."""
        if any(_key(backend) not in self._clients for backend in backends):
            self._stop([*{_key(backend) for backend in backends}])
        ids = {}
        for backend in backends:
            with self._noting_failure(backend, outcomes):
                ids[backend.text] = self._client(backend).description.service_id or backend.text
        by_id: dict[str, Client] = {}
        for backend in sorted((one for one in backends if one.text in ids), key=lambda one: (ids[one.text], one.text)):
            with self._noting_failure(backend, outcomes):
                # One service may go by two addresses.
                client = by_id.get(ids[backend.text]) or self._leased(backend, self._client(backend))
                outcomes[_key(backend)] = by_id[ids[backend.text]] = client

    @contextlib.contextmanager
    def _noting_failure(self, backend: Backend, outcomes: _Outcomes) -> Iterator[None]:
        try:
            yield
        except BackendFailure as failure:
            self._stop([_key(backend)])
            outcomes[_key(backend)] = failure

    def _leased(self, backend: Backend, client: Client) -> Client:
        client.take_lease(lambda: self.progress.say(f"Waiting for {backend.text}, which another client is using."))
        return client

    def close(self) -> None:
        self._stop(list(self._endpoints))

    def _endpoint(self, backend: Backend, threads: int = 0) -> Endpoint:
        if _key(backend) not in self._endpoints:
            built = self._built.get(_build_key(backend))
            if isinstance(built, BackendFailure):
                raise built
            if built is None:
                self._endpoints[_key(backend)] = _Remote(backend.text, token_setting())
            else:
                self._endpoints[_key(backend)] = self._start(backend, built, threads)
        return self._endpoints[_key(backend)]

    def _start(self, backend: Backend, built: str, threads: int) -> Endpoint:
        launcher = self._launcher_for(backend)
        arguments = ["--one-lease", *([f"--preload={threads}"] if threads and not backend.gpu else [])]
        if self._keeper and backend.engine and self._keeper.keeps(launcher, backend):
            key = (launcher.name, backend.engine.folder, built, backend.gpu, *cpuset())
            self._borrowed[_key(backend)] = key
            if idle := self._keeper.take(key):
                return idle
            arguments.append("--kept")
        return launcher.start(backend, built, arguments, ListenSettings(token=secrets.token_urlsafe()))

    def _client(self, backend: Backend) -> Client:
        from lockstep._runtime.client import Client

        if _key(backend) not in self._clients:
            client = self._clients[_key(backend)] = Client(self._endpoint(backend), self._timeout_s)
            client.open()
        return self._clients[_key(backend)]

    def _stop(self, keys: Sequence[tuple[str, str]]) -> None:
        def stop(key: tuple[str, str]) -> None:
            if client := self._clients.pop(key, None):
                client.close()
            endpoint, kept_as = self._endpoints.pop(key, None), self._borrowed.pop(key, None)
            if endpoint and self._keeper and kept_as and (not client or client.has_left_it_free):
                self._keeper.give_back(kept_as, endpoint)
            elif endpoint:
                endpoint.stop()

        with contextlib.suppress(RuntimeError), ThreadPoolExecutor() as pool:
            list(pool.map(stop, keys))
        for key in keys:  # No thread starts once the interpreter is shutting down.
            stop(key)
