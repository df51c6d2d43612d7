"""Has a service turn one artifact into another, and caches the result."""

from collections.abc import Mapping
from pathlib import Path

from lockstep._base.artifacts import Artifact
from lockstep._base.cache import build_once, cache_root, fingerprint, is_built
from lockstep._base.progress import Progress
from lockstep._engines.backends import Backend, parse_backend
from lockstep._engines.discovery import exporting_engine, worker_sources
from lockstep._runtime.pool import ServicePool
from lockstep_common.manifest import EngineManifest
from lockstep_proto._blobs import file_sha256


def exporter() -> Backend:
    """Returns the one pinned release that exports for every backend."""
    return parse_backend(f"exporter={exporting_engine()}")


def service_sources(engine: EngineManifest) -> list[str]:
    """Returns the hashes of all code and pins that an engine's worker may use. A shorter list would go stale."""
    return [file_sha256(path) for path, _ in worker_sources(engine)]


def transformed(
    backend: Backend,
    name: str,
    source: Artifact,
    options: Mapping[str, str],
    services: ServicePool,
    progress: Progress,
    title: str,
    if_cached: str = "",
) -> Path:
    """Returns the folder in the cache that holds the result. Raises BackendFailure."""
    if engine := backend.engine:
        build: object = [engine.name, backend.version, backend.wheel, backend.image, service_sources(engine)]
    else:
        build = sorted(services.client_for(backend).description.packages.items())
    files = [(file.name, file.sha256) for file in source.files]
    key = fingerprint(name, source.format, files, dict(source.settings), dict(options), build)

    def run(folder: Path) -> None:
        client = services.client_for(backend)
        try:
            with progress.step(title if if_cached else f"{title} (first use)") as update:
                client.transform(name, source, options, folder, lambda detail: update(detail, None))
        finally:
            client.release(blobs=True)

    folder = cache_root() / "models" / f"{name}-{key}"
    if if_cached and is_built(folder):
        progress.say(if_cached)
    return build_once(folder, run)
