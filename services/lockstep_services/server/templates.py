"""Keeps the processes that have imported the engine and fork its workers. `worker/template.py` is their other end."""

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from lockstep_common.topology import cpus_for
from lockstep_services.server.settings import Settings
from lockstep_services.server.spawning import spawn


class Template:
    """Controls one template. Its workers end when it does."""

    def __init__(self, settings: Settings, threads: int, cpus: Sequence[int], modules: Sequence[str]) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=settings.scratch))
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        self._is_starting = True
        with theirs:
            more = [str(threads), *modules]
            self._process = spawn(settings, "template", self._folder, cpus, theirs, subprocess.DEVNULL, *more)

    def wait_for_imports(self, timeout_s: float | None) -> bool:
        """Returns False if it is still importing after that long. One that has failed is not."""
        with self._lock:
            if self._is_starting and select.select([self._socket], [], [], timeout_s)[0]:
                self._is_starting = False
                with contextlib.suppress(OSError):
                    self._socket.recv(32)
            return not self._is_starting

    def ask(self, request: str, files: Sequence[int] = ()) -> int | None:
        """Returns None if the template has ended."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            socket.send_fds(self._socket, [os.fsencode(request)], files)
            return int(self._socket.recv(32))
        return None

    def end(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with self._lock:
            self._is_starting = False
            self._socket.close()
        shutil.rmtree(self._folder, ignore_errors=True)


class Fork:
    """Stands for a worker that a template has forked, with the members of `Popen` that a worker needs."""

    def __init__(self, template: Template, pid: int) -> None:
        self._template, self.pid = template, pid
        self.returncode: int | None = None

    def wait(self) -> int:
        code = self._template.ask(f"wait {self.pid}")
        self.returncode = -signal.SIGKILL if code is None else code
        return self.returncode


class Templates:
    """Holds a template for each number of threads and set of CPUs, since engines read both as they are imported."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._templates: dict[tuple[object, ...], Template] = {}
        self._preloaded: Template | None = None

    def preload(self, threads: int) -> None:
        """Starts the one template that outlasts a lease."""
        self._preloaded = self.start(threads)

    def start(self, threads: int, *, compiles: bool = False) -> Template | None:
        """Returns the template without waiting for its imports, or None if this engine has none."""
        engine = self._settings.engine
        if not (modules := engine.compiler_preload if compiles else engine.preload) or sys.platform != "linux":
            return None
        cpus = cpus_for(threads)
        with self._lock:
            if (key := (modules, threads, *cpus)) not in self._templates:
                self._templates[key] = Template(self._settings, threads, cpus, modules)
            return self._templates[key]

    def ready(self, threads: int, timeout_s: float | None, *, compiles: bool = False) -> Template | None:
        """Returns the template once its imports are over. One that takes too long is ended, and forks nothing."""
        if (template := self.start(threads, compiles=compiles)) and not template.wait_for_imports(timeout_s):
            template.end()
        return template

    def are_idle(self, timeout_s: float) -> bool:
        return all(template.wait_for_imports(timeout_s) for template in list(self._templates.values()))

    def end(self, *, keeps_preloaded: bool = False) -> None:
        with self._lock:
            for key, template in [*self._templates.items()]:
                if not (keeps_preloaded and (template is self._preloaded or self._settings.is_kept)):
                    self._templates.pop(key).end()
