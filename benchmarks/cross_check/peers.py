"""Has release 127eb89 and Polygraphy judge the same outputs, each in a process of its own."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lockstep._base.tensor_files import write_npz
from lockstep._runner.backend_run import BackendRun

RELEASE = "127eb89"
_HERE = Path(__file__).absolute().parent
# That release generated three input sets.
_INPUT_SETS = 3


class Peer:
    """Talks to a process that answers each line of JSON with a verdict, or with a request for an inner tensor."""

    def __init__(self, process: "subprocess.Popen[str]", folder: Path) -> None:
        self._process, self._folder = process, folder

    def _ask(self, message: object) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(message), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self._process.args!r} has ended")
        return json.loads(line)

    def _saved(self, side: str, backend: BackendRun) -> dict[str, Any]:
        answers = []
        for index, answer in enumerate(one for one in backend.answers if one.input_set < _INPUT_SETS):
            write_npz(path := self._folder / f"{side}-{index}.npz", answer.outputs)
            answers.append((answer.input_set, str(path)))
        return {"model": str(backend.model.files[0].path), "answers": answers}

    def differing(self, reference: BackendRun, other: BackendRun, probe: Callable[[str, int], Any]) -> list[str]:
        """Names the outputs in which it finds a mismatch."""
        reply = self._ask([self._saved("reference", reference), self._saved("other", other)])
        while not isinstance(reply, list):
            if (values := probe(reply["tensor"], reply["input_set"])) is not None:
                np.save(self._folder / "probed.npy", values)
            reply = self._ask(None if values is None else str(self._folder / "probed.npy"))
        return reply


def _unpack_release(folder: Path) -> str:
    """Returns the search path of the release's packages."""
    command = ["git", "archive", RELEASE, "orchestrator", "proto"]
    archive = subprocess.run(command, cwd=_HERE.parents[1], stdout=subprocess.PIPE, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return os.pathsep.join(str(folder / name) for name in command[3:])


@contextlib.contextmanager
def started_peers(polygraphy: str | None) -> Iterator[Mapping[str, Peer]]:
    """Yields the peers by name. `polygraphy` is that command, which has its environment's Python beside it."""
    if not polygraphy:
        yield {}
        return
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(python: str | Path, script: str, **variables: str) -> Peer:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen([python, _HERE / script], text=True, env=os.environ | variables, **pipes)
            return Peer(stack.enter_context(process), folder)

        yield {
            RELEASE: start(sys.executable, "peer_release.py", PYTHONPATH=_unpack_release(folder)),
            "Polygraphy": start(Path(polygraphy).resolve().with_name("python"), "peer_polygraphy.py"),
        }
