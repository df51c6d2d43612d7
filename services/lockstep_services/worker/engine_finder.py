"""Makes an engine's folder importable as `lockstep_services.engines.NAME`, wherever the folder lies."""

import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

from lockstep_services import engines
from lockstep_services.engine_api.adapter import Job


class EngineFinder(importlib.abc.MetaPathFinder):
    """Finds one engine's package, and nothing else.

    The folder's parent stays off every import path. For an installed engine it is the orchestrator's site-packages,
    whose libraries were built for another environment.
    """

    def __init__(self, name: str, folder: Path) -> None:
        self.package = f"{engines.__name__}.{name.replace('-', '_')}"
        self._folder = folder

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname != self.package:
            return None
        if (self._folder / "__init__.py").exists():
            return importlib.util.spec_from_file_location(fullname, self._folder / "__init__.py")
        # A folder without __init__.py becomes a namespace package.
        spec = ModuleSpec(fullname, None)
        spec.submodule_search_locations = [str(self._folder)]
        return spec


def install_finder(name: str, folder: Path) -> str:
    """Makes the engine importable, and returns the name of its package."""
    finder = EngineFinder(name, folder)
    sys.meta_path.insert(0, finder)
    return finder.package


def engine_variables(package: str, job: Job) -> dict[str, str]:
    """Returns the variables that the engine wants set before it is imported."""
    module = importlib.import_module(package)
    return dict(module.environment(job)) if hasattr(module, "environment") else {}
