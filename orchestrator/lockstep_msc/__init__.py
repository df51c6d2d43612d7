"""Brings `lockstep compress` to your own training loop, with the interface of TVM's Multi-System Compiler.

It needs the extra `lockstep-bench[msc]`. docs/guides/compress.md has an example.
"""

import importlib.util
import os

for _package in ("torch", "onnxscript"):
    if not importlib.util.find_spec(_package):
        raise ImportError(f"lockstep_msc needs {_package}: pip install 'lockstep-bench[msc]'", name=_package)
# gRPC would log each service's end, and its fork handlers can hang a DataLoader's workers.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from lockstep_msc._config import MSCStage, ToolType  # noqa: E402
from lockstep_msc._wrapper import TorchWrapper  # noqa: E402

__all__ = ["MSCStage", "ToolType", "TorchWrapper"]
