"""These functions run on a Dask worker."""

import contextlib
import platform
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import distributed

from lockstep import __version__
from lockstep._base.cache import build_once, cache_root, is_built, locked, release_cache, scratch_folder, staging_root
from lockstep._base.diagnostics import Note
from lockstep._base.progress import Progress, Update
from lockstep._models.case_files import with_paths_moved
from lockstep._render.sentences import add
from lockstep._runner.cases import CaseJob, run_here
from lockstep._schema.files import json_text
from lockstep_common.host import describe_host
from lockstep_proto._blobs import file_sha256, inside


def introduce() -> tuple[str, str]:
    """Returns the machine's id and our version. Containers on one machine give one id, since they share its CPUs."""
    return describe_host()["machine_id"], __version__


def _mirror(key: str) -> Path:
    return cache_root() / "models" / f"sent-{key}"


def _files_match_under(root: Path, files: Mapping[str, str]) -> bool:
    try:
        return all(file_sha256(root / path.lstrip("/")) == sha256 for path, sha256 in files.items())
    except OSError:
        return False


def has_files(files: Mapping[str, str], key: str) -> str | None:
    """Returns the folder below which a case's files lie here. On a shared file system, that is the root."""
    if _files_match_under(Path("/"), files):
        return "/"
    return str(_mirror(key)) if is_built(_mirror(key)) else None


def receive(transfer: str, pieces: Sequence[tuple[str, bytes]]) -> None:
    for path, data in pieces:
        target = inside(staging_root() / transfer, path.lstrip("/"))
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("ab") as file:
            file.write(data)


def keep(transfer: str, files: Mapping[str, str], key: str) -> str | None:
    """Moves received files into the cache and returns their folder, or None if they did not all arrive whole."""

    def move(folder: Path) -> None:
        for part in (staging_root() / transfer).iterdir():
            shutil.move(part, folder)

    return str(build_once(_mirror(key), move)) if _files_match_under(staging_root() / transfer, files) else None


class UntilCancelled(Progress):
    """Looks between a case's steps whether it is still wanted, since Dask cannot stop a task."""

    def __init__(self) -> None:
        super().__init__(quiet=True)
        worker = distributed.get_worker()
        self._task = worker.state.tasks[worker.get_current_task()]

    def check(self, _detail: str = "", _done: float | None = None) -> None:
        if self._task.state == "cancelled":
            raise InterruptedError("the job is no longer wanted")

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[Update]:
        self.check()
        yield self.check


def run_case(job: CaseJob, root: str) -> tuple[str, dict[str, bytes]]:
    """Returns the case as JSON, and the outputs that were to be saved, keyed by file name."""
    spec, states = with_paths_moved(job.spec, lambda path: Path(root, *path.parts[1:])), []
    # Another suite may be using the cluster too.
    with locked("fleet"), contextlib.ExitStack() as stack:
        stack.callback(release_cache)
        folder = stack.enter_context(scratch_folder())
        here = replace(job, spec=spec, outputs_folder=job.outputs_folder and folder)
        run_here([here], UntilCancelled(), lambda _job, case, _is_finished: states.append(case))
        case = states[-1]
        saved = {r.outputs_file: (folder / r.outputs_file).read_bytes() for r in case.results if r.outputs_file}
    add(case, Note.RAN_ON.of(machine=platform.node()))
    for command in (case.locate_command, case.layers_command):
        command[:] = [word.replace(root + "/", "/") for word in command]
    return json_text(case), saved
