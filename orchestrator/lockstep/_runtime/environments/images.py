"""Builds a backend's image.

A thin image holds only Lockstep's own code, and its container mounts the two environments. A complete image has a
layer for each of them below that code, so that a change to the code rebuilds only the last layer.
"""

import contextlib
import functools
import os
import re
import shlex
import shutil
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import docker
from docker.errors import DockerException, ImageNotFound

from lockstep._base.cache import fingerprint, is_built, locked, scratch_folder
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.progress import Progress
from lockstep._engines.backends import Backend
from lockstep._engines.discovery import worker_sources
from lockstep._runtime.environments.installing import install
from lockstep._runtime.environments.mountable import mountable_environment, mountable_folder, readable_mode
from lockstep._runtime.environments.parallel import raise_if_cancelled
from lockstep._runtime.environments.recipe import Recipe, engine_recipe, service_recipe
from lockstep._runtime.environments.user_image import lay_out_environment
from lockstep_proto._blobs import file_sha256

LABEL = "dev.lockstep"
PORT = 50051
_STANDARD_BASE = "debian:bookworm-slim"
_BOOTSTRAPPED_BASE = "lockstep-base:bookworm"
_HOME = "/opt/lockstep"
_DOCKERFILE = Path(__file__).with_name("Dockerfile")


def image_id(client: docker.DockerClient, name: str) -> str | None:
    try:
        return client.images.get(name).id
    except ImageNotFound:
        return None


def find_base_image(client: docker.DockerClient, *, pull: bool) -> str | None:
    """Returns the base image's id. Raises BackendFailure if it was to be pulled and cannot be."""
    setting = os.environ.get("LOCKSTEP_BASE_IMAGE")
    names = [setting] if setting else [_STANDARD_BASE, _BOOTSTRAPPED_BASE]
    try:
        found = next(filter(None, (image_id(client, name) for name in names)), None)
        return found or (client.images.pull(names[0]).id if pull else None)
    except DockerException as error:
        message = f"the base image {names[0]} cannot be pulled (`make base-image` makes one)"
        raise BackendFailure("unavailable", message, str(error)) from error


def _for_an_image(member: tarfile.TarInfo) -> tarfile.TarInfo:
    raise_if_cancelled()
    member.mode = readable_mode(member.mode)
    # Rootless Docker and Podman refuse an owner that lies outside their range of ids.
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


@dataclass(frozen=True)
class _Environment:
    title: str
    key: str
    path_in_image: str
    fill: Callable[[Path], None]


def _installed(recipe: Recipe, path_in_image: str) -> _Environment:
    return _Environment(recipe.name, recipe.key, path_in_image, lambda folder: install(recipe, folder, path_in_image))


class Images:
    """Names and builds the backends' images on one base image."""

    def __init__(self, client: docker.DockerClient, base: str, platform: str, progress: Progress) -> None:
        self._client = client
        self._base = base
        self._platform = platform
        self._progress = progress

    def is_built(self, backend: Backend, *, complete: bool) -> bool:
        base, environments = self._parts(backend)
        has_folders = complete or all(is_built(mountable_folder(one.key)) for one in environments)
        return has_folders and bool(image_id(self._client, _tag(backend, base, environments, complete=complete)))

    def build_thin(self, backend: Backend) -> tuple[str, dict[str, Path]]:
        """Returns the image's tag, and the folder to mount at each path in its container."""
        base, environments = self._parts(backend)
        # The engine's comes first, since all backends would otherwise wait for the service's before they began.
        mounts = {one.path_in_image: self._folder(one) for one in reversed(environments)}
        tag = _tag(backend, base, environments, complete=False)
        self._add_code(backend, base, tag, environments)
        return tag, mounts

    def build_complete(self, backend: Backend) -> str:
        parent, environments = self._parts(backend)
        tag = _tag(backend, parent, environments, complete=True)
        if not image_id(self._client, tag):
            assert backend.engine
            title = f"Building the image for {backend.engine.name} {backend.image or backend.version} (first use)"
            with self._progress.step(title):
                for environment in environments:
                    parent = self._add_environment(parent, environment)
                self._add_code(backend, parent, tag, environments)
        return tag

    def _parts(self, backend: Backend) -> tuple[str, list[_Environment]]:
        """Returns the id of the image to start from, and the service's and the engine's environment."""
        engine, name, path = backend.engine, backend.image, f"{_HOME}/engine"
        assert engine
        service = _installed(service_recipe(self._platform), f"{_HOME}/service")
        if not name:
            return self._base, [service, _installed(engine_recipe(backend, self._platform, self._progress), path)]
        base = self._user_image(name)
        key = f"{engine.package}-own-{fingerprint(base, engine.untested)}"
        fill = functools.partial(lay_out_environment, self._client, base, name, engine, self._platform)
        return base, [service, _Environment(f"{engine.name} for {name}", key, path, fill)]

    def _user_image(self, name: str) -> str:
        try:
            found = image_id(self._client, name)
        except DockerException as error:
            raise UsageError(f"Docker cannot look up the image {name!r}: {error}") from error
        if not found:
            raise UsageError(f"there is no image {name!r} here: build or pull it first")
        return found

    def _folder(self, environment: _Environment) -> Path:
        def fill(folder: Path) -> None:
            with self._progress.step(f"Setting up {environment.title} (first use)"):
                environment.fill(folder)

        return mountable_environment(environment.key, fill)

    def _add_environment(self, parent: str, environment: _Environment) -> str:
        tag = f"lockstep-layer:{_tag_text(environment.key)}-{fingerprint(parent)}"
        self._add_layer(parent, tag, "layer", lambda _: (self._folder(environment), environment.path_in_image))
        return tag

    def _add_code(self, backend: Backend, parent: str, tag: str, environments: Sequence[_Environment]) -> None:
        def lay_out(staging: Path) -> tuple[Path, str]:
            _lay_out_service(backend, environments, staging / "root")
            return staging / "root", ""

        self._add_layer(parent, tag, "service", lay_out)

    def _add_layer(self, parent: str, tag: str, target: str, content: Callable[[Path], tuple[Path, str]]) -> None:
        """`content` is given a scratch folder, and returns a folder with its path in the image."""
        if image_id(self._client, tag):
            return
        with locked(tag), contextlib.ExitStack() as cleanup:
            if image_id(self._client, tag):
                return
            staging = cleanup.enter_context(scratch_folder())
            folder, path_in_image = content(staging)
            context = cleanup.enter_context((staging / "context.tar").open("w+b"))
            with tarfile.open(fileobj=context, mode="w") as archive:
                archive.add(_DOCKERFILE.resolve(), "Dockerfile", filter=_for_an_image)
                archive.add(folder, f"root{path_in_image}", filter=_for_an_image)
            context.seek(0)
            try:
                self._client.images.build(
                    fileobj=context,
                    custom_context=True,
                    tag=tag,
                    target=target,
                    buildargs={"BASE_IMAGE": parent},
                    forcerm=True,
                    rm=True,
                    timeout=3600,
                    use_config_proxy=False,
                )
            except (DockerException, OSError) as error:
                raise BackendFailure("unavailable", f"Docker cannot build {tag}: {error}") from error


def _tag_text(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text)


def _tag(backend: Backend, base: str, environments: Sequence[_Environment], *, complete: bool) -> str:
    assert backend.engine
    sources = [(target, file_sha256(path)) for path, target in worker_sources(backend.engine)]
    keys = [one.key for one in environments]
    key = fingerprint(base, keys, sources, _DOCKERFILE.read_text(), file_sha256(Path(__file__)))
    return f"lockstep-{backend.engine.name}:{_tag_text(backend.version or 'own')}-{'' if complete else 'thin-'}{key}"


def _lay_out_service(backend: Backend, environments: Sequence[_Environment], root: Path) -> None:
    assert backend.engine
    home = root / _HOME[1:]
    for path, target in worker_sources(backend.engine):
        (home / "source" / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, home / "source" / target)
    # Its mode passes to the volume that is mounted there.
    (root / "cache").mkdir()
    (root / "cache").chmod(0o1777)
    # This makes the id of a thin image depend on what it mounts.
    (home / "environments").write_text("".join(f"{one.path_in_image} {one.key}\n" for one in environments))
    cache = f"/cache/{environments[-1].key}"
    command = [
        *(f"{_HOME}/service/bin/python", "-E", "-X", f"pycache_prefix={cache}/bytecode", "-m", "lockstep_services"),
        f"--engine={_HOME}/source/lockstep_services/engines/{next(iter(backend.engine.source_folders))}",
        f"--name={backend.engine.name}",
        *(f"--python={_HOME}/engine/bin/python", f"--cache={cache}", f"--address=0.0.0.0:{PORT}", "--in-container"),
    ]
    (home / "serve").write_text(f'#!/bin/sh\ncd {_HOME}/source && exec {shlex.join(command)} "$@"\n')
    (home / "serve").chmod(0o755)
