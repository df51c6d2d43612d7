"""A template is a process that imports an engine once, and then forks workers that need not import it again.

It sends one number when it is ready, and answers each request with one number. `fork FOLDER` comes with the worker's
socket and log, and gives its process id or 0. `wait PID` gives its exit code. Between requests the template sleeps.
"""

import contextlib
import gc
import importlib
import os
import socket
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from lockstep_common.parent_process import die_with_parent
from lockstep_services.engine_api.adapter import Job
from lockstep_services.worker.allocator import shift_addresses
from lockstep_services.worker.commands import work
from lockstep_services.worker.engine_finder import engine_variables, install_finder
from lockstep_services.worker.memory import map_again, resident_file_pages
from lockstep_services.worker.process_setup import die_first_without_memory

_MOST_REQUEST_BYTES = 8192


def _import_engine(package: str, threads: int, modules: Sequence[str]) -> None:
    job = Job(Path.cwd() / "model", {}, {}, {}, threads, Path.cwd() / "cache", lambda _: None)
    os.environ.update(engine_variables(package, job), CUDA_VISIBLE_DEVICES="")
    gc.disable()
    for name in modules:
        # A worker that needs the module meets the error again, and reports it.
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name, package)
    # A collection in a worker would otherwise copy every page that holds one of these objects.
    gc.collect()
    gc.freeze()
    gc.enable()


def _can_fork() -> bool:
    """Says whether the imports have left no thread running, apart from those that stop for a fork, as OpenBLAS's do."""
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    return len(list(Path("/proc/self/task").iterdir())) == 1


def _fork_group() -> int | None:
    """Returns None in the child, and in the parent the child's process id, or 0 if there is no child."""
    try:
        pid = os.fork()
    except OSError:
        return 0
    if not pid:
        return None
    # The server signals the worker's group, so that must exist before the server hears of the worker.
    os.setpgid(pid, pid)
    return pid


def _become_worker(folder: str, log: int, parent: int) -> None:
    die_with_parent()
    if os.getppid() != parent:
        os._exit(1)
    die_first_without_memory()
    for stream in (1, 2):
        os.dup2(log, stream)
    os.close(log)
    os.chdir(folder)
    os.environ.update(TMPDIR=folder, HOME=folder)
    tempfile.tempdir = None
    shift_addresses()


def _exit_as_python_would(error: BaseException | None) -> NoReturn:
    code = error.code if isinstance(error, SystemExit) else int(error is not None)
    try:
        if error and code:
            traceback.print_exception(error)
        sys.stdout.flush()
    finally:
        os._exit(code if isinstance(code, int) else int(code is not None))


def serve_forks(engine_name: str, engine_folder: Path, descriptor: int, threads: int, modules: Sequence[str]) -> None:
    """Answers the requests on the socket `descriptor` until the server closes it. Returns at once if it cannot fork."""
    os.set_inheritable(descriptor, False)
    channel, own_pid = socket.socket(fileno=descriptor), os.getpid()
    _import_engine(install_finder(engine_name, engine_folder), threads, modules)
    if not _can_fork():
        return
    sys.stdout.flush()
    pages = resident_file_pages()
    channel.send(b"0")
    while True:
        request, files, *_ = socket.recv_fds(channel, _MOST_REQUEST_BYTES, 2)
        if not request:
            return
        verb, _, argument = os.fsdecode(request).partition(" ")
        answer: int | None
        if verb == "wait":
            answer = os.waitstatus_to_exitcode(os.waitpid(int(argument), 0)[1])
        elif (answer := _fork_group()) is not None:
            for file in files:
                os.close(file)
        else:
            try:
                channel.close()
                _become_worker(argument, files[1], own_pid)
                map_again(pages)
                work(engine_name, engine_folder, files[0])
            except BaseException as error:
                _exit_as_python_would(error)
            _exit_as_python_would(None)
        channel.send(b"%d" % answer)
