"""An engine's Python runs this file as a script, because it has none of Lockstep's packages installed."""

import importlib.util
import json
import os
import re
import site
import sys
from pathlib import Path


def _print_packages() -> None:
    from importlib import metadata

    packages = {"python": ".".join(map(str, sys.version_info[:3]))}
    for distribution in metadata.distributions():
        # The first lines are enough, and parsing whole descriptions would slow every start.
        head = (distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or "")[:2000]
        name, version = (re.search(rf"^{key}: (.+)$", head, re.MULTILINE) for key in ("Name", "Version"))
        if name and version:
            packages.setdefault(re.sub(r"[-_.]+", "-", name[1].strip()).lower(), version[1].strip())
    print(json.dumps(packages))


def _import_package(folder: Path) -> None:
    """Imports one package without putting its neighbours, the service's libraries, on the path."""
    spec = importlib.util.spec_from_file_location(folder.name, folder / "__init__.py")
    assert spec and spec.loader
    sys.modules[folder.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[folder.name])


def _start(role: str, proto: str, engine_name: str, engine_folder: str, descriptor: str, cpus: str, *more: str) -> None:
    if sys.platform == "linux":
        # This comes before any library starts threads, because they inherit the affinity.
        os.sched_setaffinity(0, map(int, cpus.split(",")))
    _import_package(Path(proto))
    _import_package(Path(__file__).parents[2] / "lockstep_common")
    _import_package(Path(__file__).parents[1])
    from lockstep_common.parent_process import die_with_parent
    from lockstep_services.worker.process_setup import die_first_without_memory

    die_with_parent()
    if sys.platform == "linux" and sys.pycache_prefix:
        from lockstep_services.worker.page_cache import evict_libraries_once

        evict_libraries_once(Path(site.getsitepackages()[0]), Path(sys.pycache_prefix) / "evicted")
    if role == "template":
        from lockstep_services.worker.template import serve_forks

        serve_forks(engine_name, Path(engine_folder), int(descriptor), int(more[0]), more[1:])
    else:
        die_first_without_memory()
        from lockstep_services.worker.commands import work

        work(engine_name, Path(engine_folder), int(descriptor))


if __name__ == "__main__":
    if sys.argv[1] == "packages":
        _print_packages()
    else:
        _start(*sys.argv[1:])
