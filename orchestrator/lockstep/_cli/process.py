"""Sets the process up for a command, and turns each kind of ending into an exit code."""

import gc
import io
import os
import signal
import sys
import threading
import traceback
from types import FrameType
from typing import Any, TextIO

from lockstep._base.errors import OWN_FAILURE, Interrupted, describe, exit_code_of
from lockstep._cli.app import app

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_REPEAT_S = 0.1
# An interrupt waits no longer than this for an import, since a user's module may never finish its own.
_MOST_REPEATS = 30
_LOCKING = (threading.Condition.__enter__.__code__, threading.Condition.__exit__.__code__)
_received: list[int] = []


class _OutputFile(io.FileIO):
    """Drops what is written once the reader has gone, so that `| head` changes neither files nor the exit code."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            if not isinstance(error, BrokenPipeError) and self.fileno() == 1:
                raise OSError(error.errno, error.strerror, "the standard output") from None
            return len(data)


def _reopened(stream: TextIO | None) -> TextIO:
    file = _OutputFile(stream.fileno(), "w", closefd=False) if stream else io.FileIO(os.devnull, "w")
    # A terminal that lacks a character must not cost the result.
    encoding = stream.encoding if stream else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, "backslashreplace", line_buffering=True)


def _must_wait(frame: FrameType | None) -> bool:
    """Says whether an import is going on, or a lock is being taken or released.

    Some native modules abort the process if their import is interrupted. A lock would stay held for ever.
    """
    running = (outer.f_code for outer, _ in traceback.walk_stack(frame))
    is_unsafe = any("importlib._bootstrap" in code.co_filename or code in _LOCKING for code in running)
    return is_unsafe and len(_received) < _MOST_REPEATS


def _interrupt(number: int, frame: FrameType | None) -> None:
    _received.append(number)
    signal.setitimer(signal.ITIMER_REAL, _REPEAT_S, _REPEAT_S)
    if not _must_wait(frame):
        raise Interrupted(number)


def _repeat_lost_interrupt(_number: int, frame: FrameType | None) -> None:
    """Raises the interrupt that had to wait, or that was dropped because a finalizer was running."""
    _received.append(_received[0])
    if sys.exception() is None and not _must_wait(frame):
        raise Interrupted(_received[0])


def _hide_after_interrupt(unraisable: Any) -> None:
    """Hides an interrupt that a finalizer dropped, and the failed finalizers of objects that it left half made."""
    if not _received:
        sys.__unraisablehook__(unraisable)


def report_error(error: BaseException) -> int:
    from lockstep._base.text import printable

    notes = getattr(error, "__notes__", [])
    # A library that is interrupted as it is imported raises an error of its own.
    error = Interrupted(_received[0]) if _received else error
    if exit_code_of(error) == OWN_FAILURE:
        traceback.print_exception(error)
        print("This is a fault in Lockstep itself. Please report it, with the lines above.", file=sys.stderr)
    else:
        print(*map(printable, [f"lockstep: {describe(error)}", *notes]), sep="\n", file=sys.stderr)
    return exit_code_of(error)


def _exit_at_once_on_signals() -> None:
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number in _SIGNALS:
        signal.signal(number, lambda number, _: os._exit(128 + number))


def _keep_only_named_command() -> None:
    """Drops the other commands, since Typer would spend 50 ms on building their options."""
    named = [
        one for one in app.registered_commands if [one.name or getattr(one.callback, "__name__", "")] == sys.argv[1:2]
    ]
    app.registered_commands = named or app.registered_commands


def run_command() -> int:
    # gRPC logs to standard error by itself, and NumPy's idle BLAS threads would spin beside the timed calls.
    for name, value in (("GRPC_VERBOSITY", "NONE"), ("GRPC_ENABLE_FORK_SUPPORT", "0"), ("OPENBLAS_NUM_THREADS", "1")):
        os.environ.setdefault(name, value)
    gc.set_threshold(100_000)  # The default spends a tenth of a second on the imports' objects.
    sys.stdout, sys.stderr, sys.unraisablehook = _reopened(sys.stdout), _reopened(sys.stderr), _hide_after_interrupt
    signal.signal(signal.SIGALRM, _repeat_lost_interrupt)
    try:
        try:
            for number in _SIGNALS:
                signal.signal(number, _interrupt)
            _keep_only_named_command()
            app(prog_name="lockstep")
        finally:
            _exit_at_once_on_signals()
            sys.stdout.flush()
    except SystemExit as ending:
        return report_error(ending) if _received else int(ending.code or 0)
    except BaseException as error:
        return report_error(error)
    finally:
        gc.freeze()  # Collecting on the way out takes a tenth of a second.
    return OWN_FAILURE
