"""Decides which packages make an environment. One recipe serves both launchers."""

import platform
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from lockstep._base.cache import build_once, cache_root, fingerprint
from lockstep._base.errors import BackendFailure
from lockstep._base.progress import Progress
from lockstep._engines.backends import Backend
from lockstep._engines.discovery import package_folder
from lockstep._engines.wheels import Wheel
from lockstep_common.manifest import EngineManifest, Pins


@dataclass(frozen=True)
class Recipe:
    """Lists the packages of one environment."""

    name: str
    # This is the platform as conda names it, such as linux-64.
    platform: str
    conda: tuple[str, ...]
    pip: tuple[str, ...]
    wheel: Wheel | None = None

    @property
    def key(self) -> str:
        own_build = [self.wheel.sha256] if self.wheel else []
        return f"{self.name}-{fingerprint(self.platform, self.conda, self.pip, *own_build)}"


def conda_platform(system: str, machine: str) -> str:
    is_arm = machine.lower() in ("aarch64", "arm64")
    if system == "darwin":
        return "osx-arm64" if is_arm else "osx-64"
    return f"{system}-{'aarch64' if is_arm else '64' if machine.lower() in ('x86_64', 'amd64') else machine}"


def host_platform() -> str:
    return conda_platform(sys.platform, platform.machine())


def service_recipe(target: str) -> Recipe:
    pins = msgspec.toml.decode((package_folder("lockstep_services") / "service.toml").read_bytes(), type=Pins)
    return Recipe("service", target, pins.conda, pins.pip)


def _tested(engine: EngineManifest, version: str) -> Pins:
    extra = engine.releases.get(version, Pins())
    conda, pip = (*engine.conda, *extra.conda), (*engine.pip, *extra.pip)
    if engine.conda_package:
        return Pins(conda=(*conda, f"{engine.conda_package}=={version}"), pip=pip)
    return Pins(conda=conda, pip=(*pip, f"{engine.package}=={version}"))


def _resolved(engine: EngineManifest, backend: Backend, target: str, progress: Progress) -> Pins:
    """Resolves a release's packages and keeps the list, so that a later run gets the same and needs no network."""

    gpu = engine.gpu if backend.gpu else None

    def resolve(folder: Path) -> None:
        from lockstep._runtime.environments.releases import release_named
        from lockstep._runtime.environments.resolving import resolve_release, resolve_wheel

        with progress.step(f"Resolving {engine.name} {backend.version} (first use)"):
            if backend.wheel:
                pins = resolve_wheel(engine, backend.wheel.path, target)
            else:
                release = release_named(engine, backend.version, target)
                pins = resolve_release(engine, release, target, gpu)
                if not release.date:
                    progress.say("The index keeps no upload dates, so the dependencies are today's.")
                package = engine.conda_package
                if package and not gpu and not any(spec.startswith(package) for spec in pins.conda):
                    progress.say("This release has no conda build for the CPU, and its wheels may take several GB.")
        (folder / "pins.json").write_bytes(msgspec.json.encode(pins))

    own = [engine.releases.get(backend.version)] if gpu else []
    key = fingerprint(target, engine.untested, gpu, backend.wheel and backend.wheel.sha256, *own)
    folder = build_once(cache_root() / "recipes" / f"{engine.package}-{backend.version}-{key}", resolve)
    return msgspec.json.decode((folder / "pins.json").read_bytes(), type=Pins)


def _as_recorded(pin: str, packages: Mapping[str, str]) -> str:
    """Gives a pin the version that a report has for its package."""
    if not (found := re.fullmatch(r"([\w.-]+)==([^;\s]+)(.*)", pin)):
        return pin
    version = packages.get(re.sub(r"[-_.]+", "-", found[1]).lower(), "")
    return f"{found[1]}=={version}{found[3]}" if re.fullmatch(r"[\w.+!]+", version) else pin


def engine_recipe(backend: Backend, target: str, progress: Progress) -> Recipe:
    engine = backend.engine
    assert engine
    if engine.platforms and target not in engine.platforms and not backend.wheel:
        message = f"{engine.name} has no build for {target}, only for {engine.platforms[0]}"
        raise BackendFailure("unavailable", message, cause="platform")
    pins = _tested(engine, backend.version) if backend.is_tested else _resolved(engine, backend, target, progress)
    conda = [spec for spec, _, only_on in (pin.partition(";") for pin in pins.conda) if only_on.strip() in ("", target)]
    pip = tuple(_as_recorded(pin, backend.recorded.packages if backend.recorded else {}) for pin in pins.pip)
    return Recipe(f"{engine.package}-{backend.version}", target, tuple(conda), pip, backend.wheel)
