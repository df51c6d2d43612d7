"""Starts a worker, talks to it, pauses it, and says how it ended."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from lockstep_services.server.settings import Settings
from lockstep_services.server.spawning import spawn
from lockstep_services.server.templates import Fork, Template
from lockstep_services.worker.messages import Command, Event, FailureKind, Transform, decode_event, encode_command

_LOG_TAIL_BYTES = 4000
# A socket cannot wait much longer than this, so a longer timeout counts as none.
_FOREVER_S = 1e9


def time_limit(timeout_s: float) -> float | None:
    return timeout_s if 0 < timeout_s < _FOREVER_S else None


class WorkerProcess:
    """Controls one worker process, which is paused whenever it has no command."""

    def __init__(self, settings: Settings, folder: Path, cpus: Sequence[int], template: Template | None) -> None:
        self.folder = folder
        # A worker that takes one model after another keeps here what its engine started with, which cannot change.
        self.shared_setup: object = None
        self._socket, worker_socket = socket.socketpair()
        self._pending = b""
        self._log = b""
        self._lock = threading.Lock()
        self._process: Fork | subprocess.Popen[bytes]
        self._output, log = os.pipe()
        try:
            if template and (pid := template.ask(f"fork {folder}", [worker_socket.fileno(), log])):
                self._process = Fork(template, pid)
            else:
                # If the template failed to import the engine, this process shows why.
                self._process = spawn(settings, "work", folder, cpus, worker_socket, log)
        except OSError:
            os.close(self._output)
            raise
        finally:
            worker_socket.close()
            os.close(log)
        self._log_reader = threading.Thread(target=self._keep_log_tail, daemon=True)
        self._log_reader.start()

    def call(self, command: Command, timeout_s: float) -> Iterator[Event]:
        """Sends a command, and yields any number of `progress` events and then one `result` or `failure`."""
        deadline = time.monotonic() + timeout_s if time_limit(timeout_s) else None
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
        while data := os.read(self._output, 1 << 16):
            self._log = (self._log + data)[-_LOG_TAIL_BYTES:]
        os.close(self._output)

    def _how_it_ended(self) -> str:
        code = self._process.returncode or 0
        if code >= 0:
            return f"exited with code {code}"
        hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
        return f"was ended by {signal.Signals(-code).name}{hint}"

    def _failure(self, kind: FailureKind, message: str) -> Event:
        self._log_reader.join(1.0)
        return {"failure": {"kind": kind, "message": message, "details": self._log.decode(errors="replace")}}
