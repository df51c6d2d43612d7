"""Finds out whether a port that Docker publishes on its loopback address can be reached from this process.

It cannot with a remote daemon, nor from a container that has the daemon's socket or a Docker-in-Docker service.
Addresses do not tell these from Docker Desktop or a sidecar, which work, so a small container is asked to answer.
"""

import contextlib
import secrets
import socket
import time
from collections.abc import Mapping
from typing import Any

import docker
from docker.errors import DockerException

from lockstep._base.errors import BackendFailure
from lockstep._runtime.environments.images import LABEL, PORT
from lockstep._runtime.launchers.probes import passes_once

_TIMEOUT_S = 5.0
# Debian's and Ubuntu's smallest images have Perl. It ends by itself, in case we are killed.
_PROBE_SCRIPT = (
    f"$SIG{{ALRM}} = sub {{ exit }}; alarm 30; $s = IO::Socket::INET->new(LocalPort => {PORT}, Listen => 5); "
    "while ($c = $s->accept) { print $c $ARGV[0]; close $c }"
)


def _answers(port: int, word: str) -> bool:
    give_up = time.monotonic() + _TIMEOUT_S
    while time.monotonic() < give_up:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1) as connection:
            if connection.recv(100) == word.encode():
                return True
        time.sleep(0.05)
    return False


def _is_unreachable(client: docker.DockerClient, image: str) -> bool:
    """Says whether a probe container runs and yet gives no answer. An image that cannot run it gives False."""
    word = secrets.token_hex(8)
    with contextlib.suppress(DockerException, LookupError), contextlib.ExitStack() as cleanup:
        container = client.containers.create(
            image,
            ["-MIO::Socket::INET", "-e", _PROBE_SCRIPT, word],
            entrypoint="perl",
            ports={f"{PORT}/tcp": ("127.0.0.1", None)},  # type: ignore[dict-item]
            labels={LABEL: "probe"},
            user="10001",
            read_only=True,
            cap_drop=["ALL"],
            auto_remove=True,
            use_config_proxy=False,
        )
        cleanup.callback(container.remove, force=True)
        container.start()
        container.reload()
        if not _answers(int((container.ports[f"{PORT}/tcp"] or [])[0]["HostPort"]), word):
            container.reload()
            return container.status == "running"
    return False


def check_reachable(client: docker.DockerClient, daemon: Mapping[str, Any], image: str) -> None:
    """Raises BackendFailure if ports are unreachable."""
    if not passes_once("docker-reachable", daemon, "net", lambda: not _is_unreachable(client, image)):
        raise BackendFailure(
            "unavailable",
            "the ports that Docker publishes cannot be reached from here, as with a remote daemon, Docker-in-Docker "
            "or a mounted socket",
        )
