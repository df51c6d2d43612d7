"""Makes an engine's folder importable as `lockstep_services.engines.NAME`, wherever the folder lies."""

import importlib.abc
import importlib.util
from importlib.machinery import ModuleSpec
from pathlib import Path

from lockstep_services import engines


class EngineFinder(importlib.abc.MetaPathFinder):
    """Finds one engine's package, and nothing else.

    The folder's parent stays off every import path. For an installed engine it is the orchestrator's site-packages,
    whose libraries were built for another environment.
    """

    def __init__(self, name: str, folder: Path) -> None:
        self.package = f"{engines.__name__}.{name}"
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
