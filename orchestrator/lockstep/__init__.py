"""Lockstep runs one model on several inference engines, and says whether they agree and which is faster.

The public interface is what `__all__` lists, the `lockstep` command, its files and the gRPC protocol. Names that
start with an underscore may change in any release.
"""

import importlib
import os
import sys

TYPE_CHECKING = False  # Importing typing would delay the handling of Ctrl-C.
if TYPE_CHECKING:
    from lockstep._api.measuring import assert_agree, generate, keep_services, run, suite, throughput
    from lockstep._api.results import Report
    from lockstep._api.searching import bisect, compare, fuzz, locate
    from lockstep._base.errors import UsageError

__all__ = [
    "Report", "UsageError", "__version__", "assert_agree", "bisect", "compare", "fuzz", "generate", "keep_services",
    "locate", "run", "suite", "throughput",
]  # fmt: skip

__version__ = "0.3.0"

_WINDOWS = "Windows is not supported: Lockstep runs on Linux, which includes WSL 2"
_MODULES = {"Report": "_api.results", "UsageError": "_base.errors"}
_MODULES |= dict.fromkeys(["bisect", "compare", "fuzz", "locate"], "_api.searching")


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    # The import is late, so that `lockstep --help` loads neither NumPy nor gRPC.
    if name not in __all__:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    if sys.platform == "win32":
        raise ImportError(_WINDOWS)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Otherwise gRPC logs each service's end.
    return getattr(importlib.import_module(f"lockstep.{_MODULES.get(name, '_api.measuring')}"), name)
