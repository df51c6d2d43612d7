"""Starts processes in the engine's environment."""

import json
import os
import shutil
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

import lockstep_proto
from lockstep_services.server.settings import Settings

_BOOTSTRAP = Path(__file__).parents[1] / "worker" / "_bootstrap.py"


def _command_line(settings: Settings, *arguments: str) -> list[str]:
    # Images are read-only, so bytecode goes to the cache.
    bytecode = f"pycache_prefix={settings.cache / 'bytecode'}"
    return [settings.python, "-I", "-X", bytecode, str(_BOOTSTRAP), *arguments]


def list_packages(settings: Settings) -> dict[str, str]:
    """Returns the packages in the engine's environment. Raises OSError if its Python does not run."""
    done = subprocess.run(_command_line(settings, "packages"), capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"{settings.python} does not run: {done.stderr[-500:]}")
    packages: dict[str, str] = json.loads(done.stdout)
    return packages


def spawn(
    settings: Settings, role: str, folder: Path, cpus: Sequence[int], channel: socket.socket, log: int, *more: str
) -> "subprocess.Popen[bytes]":
    """Starts a process that leads its own group. Its role is `work` or `template`."""
    # The environment's own compiler comes first.
    programs = Path(shutil.which(settings.python) or settings.python).parent
    environment = {
        **settings.environment,
        "PATH": f"{programs}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "TMPDIR": str(folder),
        "HOME": str(folder),
        # NVIDIA's driver keeps what it compiles in HOME, which goes with the worker. Its default size is too small too.
        "CUDA_CACHE_PATH": str(settings.cache / "cuda"),
        "CUDA_CACHE_MAXSIZE": str(4 << 30),
    }
    engine = [settings.engine.name, str(settings.engine.folder)]
    arguments = [lockstep_proto.__path__[0], *engine, str(channel.fileno()), ",".join(map(str, cpus)), *more]
    return subprocess.Popen(
        _command_line(settings, role, *arguments),
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=subprocess.STDOUT,
        pass_fds=[channel.fileno()],
        env=environment,
        cwd=folder,
        start_new_session=True,
    )
