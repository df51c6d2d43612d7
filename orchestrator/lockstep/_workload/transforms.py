"""Having a service turn one artifact into another, once."""

from collections.abc import Mapping
from pathlib import Path

from lockstep._artifacts import Artifact
from lockstep._backend import Backend, parse_backend
from lockstep._cache import build_once, cache_root, fingerprint, is_built
from lockstep._client import Client
from lockstep._engines import Engine, package_folder
from lockstep._errors import BackendFailure
from lockstep._launch.services import Services
from lockstep._progress import Progress
from lockstep_proto._blobs import file_sha256


def exporter() -> Backend:
    """One pinned PyTorch exports for every backend."""
    return parse_backend("exporter=pytorch")


def connect(backend: Backend, services: Services) -> Client:
    [client] = services.connect([backend])
    if isinstance(client, BackendFailure):
        raise client
    return client


def service_sources(engine: Engine) -> list[str]:
    """Returns the hashes of all code and pins that an engine's worker may use. A shorter list would go stale."""
    shared = [path for name in ("lockstep_proto", "lockstep_services") for path in package_folder(name).glob("*.py")]
    paths = [*sorted(shared), *sorted(engine.folder.rglob("*.py")), engine.folder / "engine.toml"]
    return [file_sha256(path) for path in paths]


def transformed(
    backend: Backend,
    name: str,
    source: Artifact,
    options: Mapping[str, str],
    services: Services,
    progress: Progress,
    title: str,
    if_cached: str = "",
) -> Path:
    """The folder in the cache that holds the result. Raises BackendFailure."""
    if engine := backend.engine:
        build: object = [engine.name, backend.version, backend.wheel, backend.image, service_sources(engine)]
    else:
        build = sorted(connect(backend, services).description.packages.items())
    files = [(file.name, file.sha256) for file in source.files]
    key = fingerprint(name, source.format, files, dict(source.settings), dict(options), build)

    def run(folder: Path) -> None:
        client = connect(backend, services)
        try:
            with progress.step(title if if_cached else f"{title} (first use)") as update:
                client.transform(name, source, options, folder, lambda detail: update(detail, None))
        finally:
            client.release(blobs=True)

    folder = cache_root() / "models" / f"{name}-{key}"
    if if_cached and is_built(folder):
        progress.say(if_cached)
    return build_once(folder, run)
