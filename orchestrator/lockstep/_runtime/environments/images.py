"""Builds a backend's image in three layers, so that a change to Lockstep's own code rebuilds only the last."""

import contextlib
import os
import re
import shlex
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path

import docker
from docker.errors import DockerException, ImageNotFound

from lockstep._base.cache import fingerprint, locked, scratch_folder
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.progress import Progress
from lockstep._engines.backends import Backend
from lockstep._engines.discovery import worker_sources
from lockstep._runtime.environments.installing import install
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


def _for_an_image(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    # Bytecode is kept in the cache volume instead, and conda's records name the channel's address.
    if Path(member.name).name in ("__pycache__", "conda-meta", "direct_url.json"):
        return None
    member.mode |= 0o555 if member.isdir() or member.mode & 0o100 else 0o444
    # Rootless Docker and Podman refuse an owner that lies outside their range of ids.
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


class Images:
    """Names and builds the backends' images on one base image."""

    def __init__(self, client: docker.DockerClient, base: str, platform: str, progress: Progress) -> None:
        self._client = client
        self._base = base
        self._platform = platform
        self._progress = progress

    def tag(self, backend: Backend) -> str:
        assert backend.engine
        sources = [(target, file_sha256(path)) for path, target in worker_sources(backend.engine)]
        recipes = (service_recipe(self._platform).key, self._engine_key(backend))
        key = fingerprint(self._base, recipes, sources, _DOCKERFILE.read_text(), file_sha256(Path(__file__)))
        return f"lockstep-{backend.engine.name}:{_tag_text(backend.version or 'own')}-{key}"

    def build(self, backend: Backend) -> str:
        engine, tag, key = backend.engine, self.tag(backend), self._engine_key(backend)
        assert engine
        if image_id(self._client, tag):
            return tag
        title = f"Building the image for {engine.name} {backend.image or backend.version} (first use)"
        with self._progress.step(title):
            if name := backend.image:
                base = self._user_image(name)
                with_engine = self._with_folder(
                    self._with_environment(base, service_recipe(self._platform), "service"),
                    key,
                    "engine",
                    lambda folder: lay_out_environment(self._client, base, name, engine, self._platform, folder),
                )
            else:
                with_service = self._with_environment(self._base, service_recipe(self._platform), "service")
                recipe = engine_recipe(backend, self._platform, self._progress)
                with_engine = self._with_environment(with_service, recipe, "engine")
            self._add_layer(with_engine, tag, "service", lambda root: _lay_out_service(backend, key, root))
        return tag

    def _user_image(self, name: str) -> str:
        try:
            found = image_id(self._client, name)
        except DockerException as error:
            raise UsageError(f"Docker cannot look up the image {name!r}: {error}") from error
        if not found:
            raise UsageError(f"there is no image {name!r} here: build or pull it first")
        return found

    def _engine_key(self, backend: Backend) -> str:
        assert backend.engine
        if backend.image:
            key = fingerprint(self._user_image(backend.image), backend.engine.untested)
            return f"{backend.engine.package}-own-{key}"
        return engine_recipe(backend, self._platform, self._progress).key

    def _with_environment(self, parent: str, recipe: Recipe, name: str) -> str:
        return self._with_folder(parent, recipe.key, name, lambda folder: install(recipe, folder, f"{_HOME}/{name}"))

    def _with_folder(self, parent: str, key: str, name: str, fill: Callable[[Path], None]) -> str:
        tag = f"lockstep-layer:{_tag_text(key)}-{fingerprint(parent)}"
        self._add_layer(parent, tag, "layer", lambda root: fill(root / _HOME[1:] / name))
        return tag

    def _add_layer(self, parent: str, tag: str, target: str, fill: Callable[[Path], None]) -> None:
        with locked(tag), contextlib.ExitStack() as cleanup:
            if image_id(self._client, tag):
                return
            staging = cleanup.enter_context(scratch_folder())
            fill(staging / "root")
            context = cleanup.enter_context((staging / "context.tar").open("w+b"))
            with tarfile.open(fileobj=context, mode="w") as archive:
                archive.add(_DOCKERFILE.resolve(), "Dockerfile", filter=_for_an_image)
                archive.add(staging / "root", "root", filter=_for_an_image)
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


def _lay_out_service(backend: Backend, environment_key: str, root: Path) -> None:
    assert backend.engine
    home = root / _HOME[1:]
    for path, target in worker_sources(backend.engine):
        (home / "source" / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, home / "source" / target)
    # Its mode passes to the volume that is mounted there.
    (root / "cache").mkdir()
    (root / "cache").chmod(0o1777)
    cache = f"/cache/{environment_key}"
    command = [
        *(f"{_HOME}/service/bin/python", "-E", "-X", f"pycache_prefix={cache}/bytecode", "-m", "lockstep_services"),
        f"--engine={_HOME}/source/lockstep_services/engines/{backend.engine.name}",
        *(f"--python={_HOME}/engine/bin/python", f"--cache={cache}", f"--address=0.0.0.0:{PORT}", "--in-container"),
    ]
    (home / "serve").write_text(f'#!/bin/sh\ncd {_HOME}/source && exec {shlex.join(command)} "$@"\n')
    (home / "serve").chmod(0o755)
