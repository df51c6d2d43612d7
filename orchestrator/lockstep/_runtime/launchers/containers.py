"""Implements the `docker` launcher, which runs a service in a locked-down container and removes it afterwards."""

import contextlib
import os
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import docker
from docker.errors import DockerException
from docker.models.containers import Container
from docker.types import DeviceRequest, Mount

from lockstep._base.cache import cache_root, fingerprint
from lockstep._base.errors import BackendFailure
from lockstep._base.progress import Progress
from lockstep._engines.backends import Backend
from lockstep._runtime.environments.images import LABEL, PORT, Images, find_base_image
from lockstep._runtime.environments.recipe import conda_platform
from lockstep._runtime.launchers.forks import close_in_children
from lockstep._runtime.launchers.listening import ListenSettings
from lockstep._runtime.launchers.reachability import check_reachable
from lockstep._runtime.launchers.visibility import can_mount
from lockstep_common.topology import cpuset

_PASSED_ON = ("CUDA_VISIBLE_DEVICES", "LOCKSTEP_CACHE_GB")


def connect() -> docker.DockerClient:
    """Returns a Docker client, or raises BackendFailure where no Docker engine answers."""
    try:
        client = docker.from_env(timeout=300)
        client.ping()
    except (DockerException, OSError) as error:
        denied = " (permission denied)" if "Permission denied" in str(error) else ""
        raise BackendFailure("unavailable", f"no Docker engine answers{denied}", str(error)) from error
    return client


def cache_volume() -> str:
    """Names the volume that holds the containers' share of the cache. Each cache folder has its own."""
    return f"lockstep-cache-{fingerprint(cache_root())}"


def _remove(container: Container) -> None:
    # It may be removing itself already.
    with contextlib.suppress(DockerException, OSError):
        container.remove(force=True, v=True)


class _Container:
    """Serves as the endpoint of a service in a container. A thread starts it, so that several start at once."""

    patience_s = 60.0

    def __init__(self, image: str, create: Callable[[], Container], listening: ListenSettings) -> None:
        self.token, self._listening = listening.token, listening
        self.image_id: str | None = None
        self._exit_code: int | None = None
        self._log = b""
        self._address = ""
        threads = ThreadPoolExecutor(1)
        # Asking for the result waits for the start, and raises BackendFailure if that has failed.
        self._started = threads.submit(self._start, image, create)
        threads.shutdown(wait=False)

    def _start(self, image: str, create: Callable[[], Container]) -> Container:
        with contextlib.ExitStack() as on_failure:
            try:
                container = create()
                on_failure.callback(_remove, container)
                self._attach(container)
                on_failure.callback(self._stop, container)
                container.start()
            except (DockerException, OSError) as error:
                raise BackendFailure("unavailable", f"Docker cannot start {image}: {error}") from error
            on_failure.pop_all()
        self.image_id = container.attrs["Image"]
        return container

    def _attach(self, container: Container) -> None:
        # Its input ends when this is closed, as it is when we die.
        self._input = container.attach_socket(params={"stdin": 1, "stream": 1})
        close_in_children(self._input)
        # Both threads come before it starts: it is removed, with its log and its exit code, as soon as it stops.
        self._watcher = threading.Thread(target=self._wait, args=[container], daemon=True)
        self._watcher.start()
        threading.Thread(target=self._keep_log_tail, args=[container.attach(stream=True)], daemon=True).start()

    @property
    def address(self) -> str:
        if not self._address:
            container = self._started.result()
            try:
                container.reload()
                published = container.ports[f"{PORT}/tcp"] or []
                scheme = "grpcs" if self._listening.tls else "grpc"
                self._address = f"{scheme}://{self._listening.at(published[0]['HostPort'])}"
            except (DockerException, OSError, LookupError) as error:
                log = self._log.decode(errors="replace")
                raise BackendFailure("unavailable", "the container stopped as it started", log) from error
        return self._address

    def _wait(self, container: Container) -> None:
        with contextlib.suppress(DockerException, OSError):
            self._exit_code = container.wait(condition="removed")["StatusCode"]

    def _keep_log_tail(self, stream: Sequence[bytes]) -> None:
        with contextlib.suppress(DockerException, OSError, ValueError):
            for data in stream:
                self._log = (self._log + data)[-4000:]

    def how_it_ended(self, wait_s: float) -> BackendFailure | None:
        self._started.result()
        self._watcher.join(wait_s)
        if self._exit_code is None:
            return None
        how = "was killed (exit code 137)" if self._exit_code == 137 else f"exited with code {self._exit_code}"
        return BackendFailure("crashed", f"the container {how}", self._log.decode(errors="replace"))

    def why_silent(self) -> str:
        container = self._started.result()
        with contextlib.suppress(DockerException, OSError):
            container.reload()
        return "its container is paused" if container.status == "paused" else ""

    def stop(self) -> None:
        if not self._started.exception():
            self._stop(self._started.result())

    def _stop(self, container: Container) -> None:
        _remove(container)
        self._watcher.join(10)
        self._input.close()


class DockerLauncher:
    name = "docker"

    def __init__(self, progress: Progress, *, only_builds: bool = False) -> None:
        """Raises BackendFailure without a Docker engine or a base image, or if containers cannot be reached."""
        self.client = connect()
        base = find_base_image(self.client, pull=True)
        assert base
        daemon = self.client.info()
        if not only_builds:
            check_reachable(self.client, daemon, base)
        self.platform = conda_platform("linux", self.client.images.get(base).attrs["Architecture"])
        self._images = Images(self.client, base, self.platform, progress)
        self._can_mount = can_mount(self.client, daemon, base)
        # These are the folders that each thin image needs, by their paths in its container.
        self._mounts: dict[str, dict[str, Path]] = {}

    def is_built(self, backend: Backend) -> bool:
        return self._images.is_built(backend, complete=not self._can_mount)

    def build(self, backend: Backend) -> str:
        if not self._can_mount:
            return self._images.build_complete(backend)
        tag, mounts = self._images.build_thin(backend)
        self._mounts[tag] = mounts
        return tag

    def publish(self, backend: Backend, built: str) -> None:
        """Names a complete image, since its containers outlive this process and its hold on the cache."""
        tag = self._images.build_complete(backend)
        self.client.images.get(tag).tag(tag.partition(":")[0], "latest")

    def start(self, backend: Backend, built: str, arguments: Sequence[str], listening: ListenSettings) -> _Container:
        return _Container(built, lambda: self._create(backend, built, arguments, listening), listening)

    def _create(self, backend: Backend, built: str, arguments: Sequence[str], listening: ListenSettings) -> Container:
        # Under taskset, containers get the CPUs that a local service would inherit.
        cpus = ",".join(map(str, cpuset())) if len(cpuset()) != os.cpu_count() else None
        # Rootless Docker drops a cpuset with only a warning, so the service also moves itself there.
        arguments = [*arguments, f"--cpus={cpus}"] if cpus else arguments
        passed_on = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        folders = self._mounts.get(built, {})
        environments = [Mount(path, str(folder), type="bind", read_only=True) for path, folder in folders.items()]
        return self.client.containers.create(
            built,
            [*arguments, "--tied"],
            name=f"lockstep-{backend.engine and backend.engine.name}-{secrets.token_hex(4)}",
            labels={LABEL: "service", f"{LABEL}.backend": backend.label, f"{LABEL}.owner": str(os.getpid())},
            environment={**listening.variables, **passed_on},
            ports={f"{PORT}/tcp": (listening.host, listening.port or None)},  # type: ignore[dict-item]
            mounts=[Mount("/tmp", None), Mount("/cache", cache_volume()), *environments],
            device_requests=[DeviceRequest(count=-1, capabilities=[["gpu"]])] if backend.gpu else None,
            stdin_open=True,
            read_only=True,
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            cpuset_cpus=cpus,
            auto_remove=True,
            use_config_proxy=False,
        )
