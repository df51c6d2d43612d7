"""Lists the releases of an engine that exist, from the user's package index and conda channel."""

import functools
import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

import pypi_simple
import requests
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from lockstep._base.errors import BackendFailure, UsageError
from lockstep._engines.discovery import engine_named
from lockstep._runtime.environments.indexes import index_addresses, installer_environment, merges_indexes, run_conda
from lockstep_common.manifest import EngineManifest

_MINORS = range(10, 20)
_WHEEL_PLATFORMS = {
    "linux-64": "(many)?linux.*_x86_64",
    "linux-aarch64": "(many)?linux.*_aarch64",
    "osx-64": "macosx.*_(x86_64|universal2)",
    "osx-arm64": "macosx.*_(arm64|universal2)",
}


@dataclass
class Release:
    version: str
    # These are the minor versions of Python 3 that it has a wheel for.
    pythons: frozenset[int] = frozenset()
    # This is the date of its newest wheel, or None where the index keeps no dates.
    date: datetime | None = None
    is_yanked: bool = False
    # This is the date of its newest conda build, or None if it has none.
    conda_date: datetime | None = None


def wheel_pythons(tags: Iterable[Tag], platform: str, requires_python: str | None = None) -> frozenset[int]:
    minors: set[int] = set()
    for tag in tags:
        interpreter = re.fullmatch(r"(cp|py)3([0-9]*)", tag.interpreter)
        if interpreter and re.fullmatch(f"any|{_WHEEL_PLATFORMS.get(platform, '')}", tag.platform):
            own = int(interpreter[2] or 0)
            if tag.abi in ("abi3", "none"):
                minors.update(minor for minor in _MINORS if minor >= own)
            elif tag.abi == tag.interpreter and own in _MINORS:
                minors.add(own)
    allowed = SpecifierSet(requires_python or "")
    return frozenset(minor for minor in minors if allowed.contains(f"3.{minor}.99"))


def _files(package: str) -> list[pypi_simple.DistributionPackage]:
    """Lists a package's files on the indexes that uv would use: all of them, or else the first that has it."""
    session, files, failure = requests.Session(), list[pypi_simple.DistributionPackage](), None
    session.verify = installer_environment().get("SSL_CERT_FILE") or ssl.get_default_verify_paths().cafile or True
    for address in index_addresses(default=pypi_simple.PYPI_SIMPLE_ENDPOINT):
        try:
            files += pypi_simple.PyPISimple(address, session=session).get_project_page(package, timeout=30).packages
        except pypi_simple.NoSuchProjectError:
            continue
        except (OSError, ValueError) as error:
            cause = re.sub(r"//[^/\s]*@", "//", str(error))[:300]  # This removes the index's password.
            failure = BackendFailure("unavailable", f"cannot list the releases of {package}: {cause}")
            # An index in a storage bucket answers 403 for a package that it lacks.
            if not merges_indexes() or getattr(getattr(error, "response", None), "status_code", 0) not in (401, 403):
                raise failure from None
        if not merges_indexes():
            break
    if failure and not files:
        raise failure
    return files


def _wheels(package: str, platform: str) -> dict[Version, Release]:
    found: dict[Version, Release] = {}
    for file in _files(package):
        try:
            _, version, _, tags = parse_wheel_filename(file.filename)
        except InvalidWheelFilename:
            continue
        if pythons := wheel_pythons(tags, platform, file.requires_python):
            release = found.setdefault(version, Release(str(version), is_yanked=True))
            release.pythons |= pythons
            release.date = max(filter(None, (release.date, file.upload_time)), default=None)
            release.is_yanked &= file.is_yanked
    return found


def gpu_release(package: str, version: str, platform: str) -> Release:
    """Returns a release of an engine's separate GPU package, which has dates and Pythons of its own."""
    found = _wheels(package, platform)
    if Version(version) not in found:
        known = ", ".join(str(one) for one in sorted(found) if not one.is_prerelease) or "none"
        raise BackendFailure("unavailable", f"{package} has no release {version} for {platform}; there are: {known}")
    return found[Version(version)]


@functools.cache
def _releases(engine_name: str, platform: str) -> list[Release]:
    engine = engine_named(engine_name)
    found = _wheels(engine.package, platform)
    if engine.conda_package:
        dates = run_conda("dates", f"list the releases of {engine.name}", name=engine.conda_package, platform=platform)
        for release in found.values():
            release.conda_date = datetime.fromisoformat(dates[release.version]) if release.version in dates else None
    return [found[version] for version in sorted(found)]


def list_releases(engine: EngineManifest, platform: str) -> list[Release]:
    """Returns the releases with a build for this platform and Python 3.10 or later, oldest first."""
    return _releases(engine.name, platform)


def release_named(engine: EngineManifest, version: str, platform: str) -> Release:
    releases = list_releases(engine, platform)
    if found := next((release for release in releases if release.version == version), None):
        return found
    final = [r.version for r in releases if not r.is_yanked and not Version(r.version).is_prerelease]
    raise UsageError(
        f"{engine.name} has no release {version} for {platform} and Python 3.10 or later; "
        f"there are: {', '.join(final) or 'none'}"
    )
