"""Defines what the two launchers have in common, and chooses between them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.progress import Progress
from lockstep._engines.backends import Backend
from lockstep._runtime.launchers.listening import ListenSettings
from lockstep._runtime.launchers.local import LocalLauncher

if TYPE_CHECKING:
    from lockstep._runtime.endpoints import Endpoint


class Launcher(Protocol):
    """Builds a backend's environment, and starts its service."""

    name: str
    # This is the platform of its environments, as conda names it.
    platform: str

    def is_built(self, backend: Backend) -> bool: ...

    def build(self, backend: Backend) -> str:
        """Makes the backend's environment or image, if need be, and returns what `start` needs to find it."""

    def publish(self, backend: Backend, built: str) -> None:
        """Gives what was built a fixed name, where other tools need one."""

    def start(self, backend: Backend, built: str, arguments: Sequence[str], listening: ListenSettings) -> "Endpoint":
        """Returns at once: the service may not answer yet. It ends if this process does."""


def choose_launcher(name: str | None, progress: Progress, *, only_builds: bool = False) -> Launcher:
    if name != "local":
        from lockstep._runtime.launchers.containers import DockerLauncher

        try:
            return DockerLauncher(progress, only_builds=only_builds and name == "docker")
        except BackendFailure as failure:
            if name == "docker":
                raise UsageError(f"--launcher docker: {failure}; or use --launcher local") from failure
            progress.say(f"Using the local launcher: {failure}.")
    return LocalLauncher(progress)
