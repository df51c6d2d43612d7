"""Finds the packages for a release that has no tested pins, or for a user's own wheel.

An old release breaks on today's dependencies, so they are chosen as they were when it came out.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from lockstep._base.cache import scratch_folder
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._runtime.environments.indexes import run_conda, uv_pip, wheel_platform
from lockstep._runtime.environments.releases import Release, gpu_release, list_releases, wheel_pythons
from lockstep_common.manifest import EngineManifest, GpuPackages, Pins

# What comes out with a release, such as its torchvision, follows it within this long.
_PYPI_MARGIN = timedelta(days=2)
_CONDA_MARGIN = timedelta(days=30)
# Workers and the converters need this much. Older engines run on it too.
_OLDEST_NUMPY = "1.26.4"


def _name(pin: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", pin)[0])


def _usual_python(engine: EngineManifest) -> int:
    pins = (re.match(r"python\W+3\.([0-9]+)", spec) for spec in engine.conda)
    return next((int(pin[1]) for pin in pins if pin), 12)


def _has_no_solution(failure: BackendFailure) -> bool:
    """Says whether rattler or uv found no solution. A network's failure must not settle which packages are kept."""
    return bool(re.search("Cannot solve|No solution found", failure.details))


def _with_optional(engine: EngineManifest, solve: Callable[[Sequence[str]], list[str]]) -> list[str]:
    try:
        return solve(engine.untested.optional)
    except BackendFailure as failure:
        if not engine.untested.optional or not _has_no_solution(failure):
            raise
        return solve(())


def _overrides(engine: EngineManifest, solved: Iterable[str]) -> list[str]:
    numpy = next(Version(pin.partition("==")[2].split()[0]) for pin in solved if _name(pin) == "numpy")
    is_too_old = numpy < Version(_OLDEST_NUMPY) and "numpy" not in map(_name, engine.untested.pip)
    return [*engine.untested.pip, *([f"numpy=={_OLDEST_NUMPY}"] if is_too_old else [])]


def _from_conda(engine: EngineManifest, release: Release, python: str, platform: str) -> Pins:
    assert release.conda_date
    before = (release.conda_date + _CONDA_MARGIN).isoformat()
    specs = [python, f"{engine.conda_package}=={release.version}", "numpy"]

    def solve(optional: Sequence[str]) -> list[str]:
        wanted = [*specs, *engine.untested.conda, *optional]
        purpose = f"resolve {engine.name} {release.version}"
        return list(run_conda("solve", purpose, specs=wanted, platform=platform, before=before))

    solved = _with_optional(engine, solve)
    return Pins(conda=tuple(solved), pip=tuple(_overrides(engine, solved)))


def _compile(
    requirements: Sequence[str], minor: int, wheels: str | None, date: datetime | None, preferred: Sequence[str]
) -> list[str]:
    with scratch_folder() as folder:
        # uv keeps the versions that it finds in its output file, where they fit.
        output = folder / "pins.txt"
        output.write_text("\n".join(preferred), encoding="utf-8")
        uv_pip(
            *("compile", "-", "--no-header", "--no-annotate", "--only-binary=:all:", f"--output-file={output}"),
            f"--python-version=3.{minor}",
            *([f"--python-platform={wheels}"] if wheels else []),
            *([f"--exclude-newer={(date + _PYPI_MARGIN).isoformat()}"] if date else []),
            purpose=f"resolve {requirements[0]}",
            stdin="\n".join(requirements),
        )
        return [line for line in output.read_text(encoding="utf-8").splitlines() if re.fullmatch(r"\S+==\S+", line)]


def _from_wheels(
    engine: EngineManifest, release: Release, wanted: Sequence[str], wheels: str | None, preferred: Sequence[str] = ()
) -> Pins:
    minor = min(release.pythons, key=lambda minor: abs(minor - _usual_python(engine)))
    solved = _with_optional(engine, lambda extra: _compile([*wanted, *extra], minor, wheels, release.date, preferred))
    overrides = _overrides(engine, solved)
    replaced = {*map(_name, overrides), *engine.untested.omit}
    kept = [pin for pin in solved if _name(pin) not in replaced]
    return Pins(conda=(f"python=3.{minor}", *engine.untested.conda), pip=(*kept, *overrides))


def resolve_release(engine: EngineManifest, release: Release, platform: str, gpu: GpuPackages | None = None) -> Pins:
    for python in (f"python=3.{_usual_python(engine)}", "python>=3.10") if release.conda_date and not gpu else ():
        try:
            return _from_conda(engine, release, python, platform)
        except BackendFailure as failure:
            if not _has_no_solution(failure):  # Its conda builds may all be for another Python.
                raise
    wanted = [f"{(gpu and gpu.package) or engine.package}=={release.version}", "numpy"]
    if gpu:
        release = gpu_release(gpu.package, release.version, platform) if gpu.package else release
        older = (needs for fits, needs in gpu.older.items() if SpecifierSet(fits).contains(release.version, True))
        wanted += next(older, gpu.requires)
    pins = _from_wheels(engine, release, wanted, wheel_platform(platform))
    # On a GPU, a tested release keeps what it has for the CPU, such as the libraries that load models.
    own = engine.releases.get(release.version, Pins()).pip
    others = (pin for pin in pins.pip if _name(pin) not in map(_name, own))
    return Pins(conda=pins.conda, pip=(*others, *own))


def resolve_wheel(engine: EngineManifest, wheel: Path, platform: str) -> Pins:
    """Returns a wheel's dependencies: those of the release that it was built from, if its version names one."""
    name, version, _, tags = parse_wheel_filename(wheel.name)
    if not (pythons := wheel_pythons(tags, platform)):
        raise UsageError(f"{wheel} is not built for {platform} and Python 3.10 or later")
    date, preferred = None, [*engine.pip, *engine.releases.get(version.public, Pins()).pip]
    if version.public not in (engine.version, *engine.releases):
        date = next((r.date for r in list_releases(engine, platform) if r.version == version.public), None)
    wanted = [f"{name} @ {wheel.absolute().as_uri()}", "numpy"]
    return _from_wheels(engine, Release(version.public, pythons, date), wanted, wheel_platform(platform), preferred)
