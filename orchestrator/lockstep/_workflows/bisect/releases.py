"""Lists an engine's releases between two ends."""

from dataclasses import replace

from packaging.version import Version

from lockstep._base.errors import UsageError
from lockstep._engines.backends import Backend, parse_backend
from lockstep._engines.discovery import engine_named
from lockstep._runtime.environments.releases import Release, list_releases, release_named


def _releases(backend: Backend, first: str, last: str, platform: str, pre: bool) -> list[Release]:
    assert backend.engine
    start, end = (Version(release_named(backend.engine, version, platform).version) for version in (first, last))
    if start >= end:
        raise UsageError(f"--from {first} must be an earlier release than --to {last}")
    return [
        release
        for release in list_releases(backend.engine, platform)
        if start <= (version := Version(release.version)) <= end
        and (version in (start, end) or (not release.is_yanked and (pre or not version.is_prerelease)))
    ]


def at_release(backend: Backend, version: str, *, stock: bool = False) -> Backend:
    assert backend.engine
    if stock:
        engine = engine_named(backend.engine.family)
        text = f"{engine.name}@{version}:stock"
        plain = replace(backend, engine=engine, options={"stock": "true"}, records=None)
        return replace(plain, label=text, text=text, version=version)
    options = backend.text.partition(":")[2]
    text = f"{backend.engine.name}@{version}{':' if options else ''}{options}"
    # Each release has a default database of its own.
    records = parse_backend(text).records if backend.has_database else backend.records
    return replace(backend, label=text, text=text, version=version, records=records)


class Releases:
    def __init__(self, backend: Backend, first: str, last: str, platform: str, *, pre: bool) -> None:
        assert backend.engine
        self._backend, engine = backend, backend.engine
        releases = _releases(backend, first, last, platform, pre)
        self.engine = engine.name
        self.names = [release.version for release in releases]
        # These are cheap to set up.
        self.quick = [release.version for release in releases if release.conda_date or not engine.conda_package]
        self.subjects: dict[str, str] = {}

    def backend(self, name: str, *, stock: bool = False) -> Backend:
        return at_release(self._backend, name, stock=stock)
