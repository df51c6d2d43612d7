"""Implements the `local` launcher, which runs a service as a process, with its engine in the pinned environment."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from lockstep._base.cache import cache_root, is_built
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.progress import Progress
from lockstep._engines.backends import Backend
from lockstep._runtime.environments.installing import environment_folder, local_python
from lockstep._runtime.environments.recipe import Recipe, engine_recipe, host_platform
from lockstep._runtime.launchers.forks import close_in_children
from lockstep._runtime.launchers.listening import ListenSettings


class _Process:
    """Serves as the endpoint of a service in a local process."""

    image_id: str | None = None
    patience_s = 60.0

    def __init__(self, command: Sequence[str], listening: ListenSettings) -> None:
        self.token = listening.token
        # This process removes the folder, so that a service that is killed leaves nothing.
        self._scratch = Path(tempfile.mkdtemp(prefix="lockstep-"))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*command, f"--scratch={self._scratch}", "--tied"],
            env={**os.environ, **listening.variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,  # Ctrl-C is for the orchestrator, which then stops its services.
        )
        close_in_children(self._process.stdin)
        self._address = ""

    @property
    def address(self) -> str:
        assert self._process.stdout
        self._address = self._address or self._process.stdout.readline().rpartition(" ")[2].strip()
        if not self._address:
            ended = self.how_it_ended(3.0)
            log = ended.details if ended else ""
            cause = log.strip().rpartition("\n")[2]
            raise BackendFailure("unavailable", f"the service did not start: {cause}", log)
        return self._address

    def how_it_ended(self, wait_s: float) -> BackendFailure | None:
        try:
            code = self._process.wait(wait_s)
        except subprocess.TimeoutExpired:
            return None
        self._log.seek(0)
        how = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
        return BackendFailure("crashed", f"the service {how}", self._log.read()[-4000:].decode(errors="replace"))

    def why_silent(self) -> str:
        with contextlib.suppress(OSError):
            if Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T":
                return "its process is stopped"
        return ""

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.communicate(timeout=3)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.communicate()
        self._log.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


class LocalLauncher:
    name = "local"

    def __init__(self, progress: Progress) -> None:
        self.platform = host_platform()
        self._progress = progress

    def _recipe(self, backend: Backend) -> Recipe:
        if backend.image:
            raise UsageError(f"backend {backend.text!r}: an image needs the docker launcher")
        return engine_recipe(backend, self.platform, self._progress)

    def is_built(self, backend: Backend) -> bool:
        return is_built(environment_folder(self._recipe(backend)))

    def build(self, backend: Backend) -> str:
        return str(local_python(self._recipe(backend), self._progress))

    def publish(self, backend: Backend, built: str) -> None:
        """Does nothing, since only Lockstep starts these environments."""

    def start(self, backend: Backend, built: str, arguments: Sequence[str], listening: ListenSettings) -> _Process:
        assert backend.engine
        # Each environment has its own cache, since two builds of an engine may carry the same version.
        cache = cache_root() / "engines" / Path(built).parents[1].name
        command = [sys.executable, "-P", "-m", "lockstep_services", f"--engine={backend.engine.folder}"]
        command += [f"--name={backend.engine.name}"]
        command += [f"--python={built}", f"--cache={cache}", f"--address={listening.at(listening.port)}", *arguments]
        return _Process(command, listening)
