"""Finds out whether containers can run the environments in this machine's cache, from a read-only mount.

They cannot if the daemon has another file system, or if SELinux forbids it. So a small container is asked to run a
script from there.
"""

import contextlib
import os
import secrets
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException
from docker.types import Mount

from lockstep._runtime.environments.images import LABEL
from lockstep._runtime.environments.mountable import mountable_root
from lockstep._runtime.launchers.probes import passes_once


def _runs_a_script(client: docker.DockerClient, image: str) -> bool:
    with contextlib.suppress(DockerException, OSError), contextlib.ExitStack() as cleanup:
        mountable_root().mkdir(parents=True, exist_ok=True)
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".probe", dir=mountable_root())))
        script = folder / secrets.token_hex(8)
        script.write_text("#!/bin/sh\n", encoding="utf-8")
        for path in (folder, script):
            path.chmod(0o755)
        container = client.containers.create(
            image,
            entrypoint=[f"/probe/{script.name}"],
            mounts=[Mount("/probe", str(folder), type="bind", read_only=True)],
            labels={LABEL: "probe"},
            user="10001",
            network_mode="none",
            read_only=True,
            cap_drop=["ALL"],
            use_config_proxy=False,
        )
        cleanup.callback(container.remove, force=True, v=True)
        container.start()
        return bool(container.wait()["StatusCode"] == 0)
    return False


def can_mount(client: docker.DockerClient, daemon: Mapping[str, Any], image: str) -> bool:
    # A daemon in a virtual machine may see the files, but reads them slowly.
    is_virtual = sys.platform != "linux" or daemon.get("KernelVersion") != os.uname().release
    if is_virtual or os.environ.get("LOCKSTEP_COMPLETE_IMAGES", "") not in ("", "0"):
        return False
    return passes_once("docker-mounts", daemon, "mnt", lambda: _runs_a_script(client, image))
