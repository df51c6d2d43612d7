"""Starts a worker, talks to it, pauses it, and says how it ended."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import lockstep_proto
from lockstep_services.server.settings import Settings
from lockstep_services.worker.messages import Command, Event, FailureKind, Transform, decode_event, encode_command

_BOOTSTRAP = Path(__file__).parents[1] / "worker" / "_bootstrap.py"
_LOG_TAIL_BYTES = 4000
# A socket cannot wait much longer than this, so a longer timeout counts as none.
_FOREVER_S = 1e9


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


class WorkerProcess:
    """Controls one worker process, which is paused whenever it has no command."""

    def __init__(self, settings: Settings, folder: Path, cpus: Sequence[int]) -> None:
        self.folder = folder
        # A worker that takes one model after another keeps here what its engine started with, which cannot change.
        self.shared_setup: object = None
        self._socket, worker_socket = socket.socketpair()
        self._pending = b""
        self._log = b""
        self._lock = threading.Lock()
        # The environment's own compiler comes first.
        programs = Path(shutil.which(settings.python) or settings.python).parent
        environment = {
            **settings.environment,
            "PATH": f"{programs}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "TMPDIR": str(folder),
            "HOME": str(folder),
        }
        engine = [settings.engine.name, str(settings.engine.folder)]
        arguments = [lockstep_proto.__path__[0], *engine, str(worker_socket.fileno()), ",".join(map(str, cpus))]
        with worker_socket:
            self._process = subprocess.Popen(
                _command_line(settings, "work", *arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[worker_socket.fileno()],
                env=environment,
                cwd=folder,
                start_new_session=True,
            )
        self._log_reader = threading.Thread(target=self._keep_log_tail, daemon=True)
        self._log_reader.start()

    def call(self, command: Command, timeout_s: float) -> Iterator[Event]:
        """Sends a command, and yields any number of `progress` events and then one `result` or `failure`."""
        deadline = time.monotonic() + timeout_s if 0 < timeout_s < _FOREVER_S else None
        self._signal(signal.SIGCONT)
        try:
            self._socket.sendall(encode_command(command))
            while "progress" in (event := self._receive(deadline)):
                yield event
                # Each trial of a tuning is a step of its own, and so is each part of a long transform.
                if deadline and ("record" in event["progress"] or isinstance(command, Transform)):
                    deadline = time.monotonic() + timeout_s
        except TimeoutError:
            self.end()
            event = self._failure("KIND_TIMEOUT", f"no answer within {timeout_s:g} s")
        except (OSError, EOFError):
            self.end()
            event = self._failure("KIND_CRASHED", f"the engine's process {self._how_it_ended()}")
        # Idle engines spin, and would take CPU from the one whose turn it is.
        self._signal(signal.SIGSTOP)
        yield event

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def end(self) -> None:
        with self._lock:
            if self._process.returncode is None:
                self._signal(signal.SIGKILL)
                self._process.wait()
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
                self._socket.close()
                shutil.rmtree(self.folder, ignore_errors=True)

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def _receive(self, deadline: float | None) -> Event:
        while b"\n" not in self._pending:
            self._socket.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-3))
            data = self._socket.recv(1 << 16)
            if not data:
                raise EOFError
            self._pending += data
        line, _, self._pending = self._pending.partition(b"\n")
        return decode_event(line)

    def _keep_log_tail(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            while data := os.read(output.fileno(), 1 << 16):
                self._log = (self._log + data)[-_LOG_TAIL_BYTES:]

    def _how_it_ended(self) -> str:
        code = self._process.returncode
        if code >= 0:
            return f"exited with code {code}"
        hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
        return f"was ended by {signal.Signals(-code).name}{hint}"

    def _failure(self, kind: FailureKind, message: str) -> Event:
        self._log_reader.join(1.0)
        return {"failure": {"kind": kind, "message": message, "details": self._log.decode(errors="replace")}}
