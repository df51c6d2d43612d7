"""Provides onnx2pytorch without its dependencies.

It asks for torchvision, which Lockstep does not need. pip would install that from PyPI, together with the CUDA build of
PyTorch that it pins, in place of the user's own.
"""

import importlib.util
import sys
from pathlib import Path

from lockstep._base.cache import build_once, cache_root, fingerprint
from lockstep._base.errors import BackendFailure
from lockstep._engines.discovery import engine_named
from lockstep._runtime.environments.indexes import uv_pip


def provide_converter() -> None:
    """Installs the pinned converter into Lockstep's cache at first use, unless the user has one."""
    if importlib.util.find_spec("onnx2pytorch"):
        return
    pin = next(pin for pin in engine_named("pytorch").pip if pin.startswith("onnx2pytorch=="))

    def install(folder: Path) -> None:
        uv_pip(
            "install", "--no-deps", f"--python={sys.executable}", f"--target={folder}", pin, purpose=f"install {pin}"
        )

    try:
        sys.path.append(str(build_once(cache_root() / "environments" / f"onnx2pytorch-{fingerprint(pin)}", install)))
    except BackendFailure as failure:
        raise ImportError(f"{failure.message}; run: pip install --no-deps {pin}", name="onnx2pytorch") from failure
