"""Solves and installs conda packages, in a process of its own.

Rattler reads its settings from the environment, and leaves threads behind that have no place beside a benchmark.
"""

import asyncio
import os
from datetime import datetime
from typing import Any

import rattler

# This is what the images' base may be assumed to have.
_IMAGE_SYSTEM = {"__unix": "0", "__linux": "4.18", "__glibc": "2.28"}


def _channel() -> str:
    return os.environ.get("LOCKSTEP_CONDA_CHANNEL") or "conda-forge"


def _system(for_image: bool) -> list[Any]:
    if not for_image:
        return list(rattler.VirtualPackage.detect())
    return [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in _IMAGE_SYSTEM.items()
    ]


async def _records(specs: list[str], platform: Any, for_image: bool, before: str | None = None) -> list[Any]:
    return await rattler.solve(
        [_channel()],
        specs,
        platforms=[platform, "noarch"],
        virtual_packages=_system(for_image),
        exclude_newer=datetime.fromisoformat(before) if before else None,
    )


async def _dates(name: str, platform: Any) -> dict[str, str]:
    """Returns when each version was last built."""
    [records] = await rattler.Gateway().query([_channel()], [platform], [name], recursive=False)
    return dict(sorted((str(record.version), record.timestamp.isoformat()) for record in records if record.timestamp))


async def _solve(specs: list[str], platform: str, before: str) -> list[str]:
    records = await _records(specs, platform, platform.startswith("linux"), before)
    return sorted(f"{record.name.normalized}=={record.version} {record.build}" for record in records)


async def _install(specs: list[str], platform: Any, folder: str, final_prefix: str | None) -> None:
    records = await _records(specs, platform, final_prefix is not None)
    await rattler.install(
        records, folder, platform=rattler.Subdir(platform), alternative_target_prefix=final_prefix, show_progress=False
    )


def perform(action: str, **arguments: Any) -> Any:
    actions: dict[str, Any] = {"dates": _dates, "solve": _solve, "install": _install}
    return asyncio.run(actions[action](**arguments))
