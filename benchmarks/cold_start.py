"""Times `lockstep suite default` from empty caches and then again: `.venv/bin/python benchmarks/cold_start.py`.

Run it on a machine that is idle. It exits 1 if a run fails or misses its target. It uses caches and a base image of its
own, so that nothing from an earlier run is found, and removes only those afterwards.
"""

import argparse
import contextlib
import io
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from docker.errors import NotFound

from lockstep._runtime.environments.images import LABEL, find_base_image
from lockstep._runtime.launchers.containers import cache_volume, connect

TARGETS_S = {"cold": 7 * 60, "warm": 3.5 * 60}
# Each of these would lead to a cache that is already filled.
OTHER_CACHES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_XET_CACHE", "UV_CACHE_DIR", "RATTLER_CACHE_DIR")


@contextlib.contextmanager
def own_base_image() -> Iterator[str]:
    """Yields the base image with a new label, which changes the name of every image that is built on it."""
    client, label = connect(), f"{LABEL}.cold-start={secrets.token_hex(8)}"
    recipe = f"FROM {find_base_image(client, pull=True)}\nLABEL {label}"
    image, _ = client.images.build(fileobj=io.BytesIO(recipe.encode()), rm=True)
    try:
        yield str(image.id)
    finally:
        with contextlib.suppress(NotFound):
            client.volumes.get(cache_volume()).remove()
        # Those images inherit the label. The newest goes first, since each holds on to the one below.
        built = client.images.list(all=True, filters={"label": label})
        for one in sorted(built, key=lambda one: str(one.attrs["Created"]), reverse=True):
            with contextlib.suppress(NotFound):
                client.images.remove(str(one.id))


def timed(command: Sequence[str]) -> tuple[float, int]:
    """Returns the wall time and the exit code. Each line of output is shown with the time at which it came."""
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout
        for line in process.stdout:
            print(f"{time.monotonic() - began:6.1f} s  {line}", end="", file=sys.stderr, flush=True)
    return time.monotonic() - began, process.returncode


def minutes(seconds: float) -> str:
    return "{} min {} s".format(*divmod(round(seconds), 60))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launcher", choices=["docker", "local"], default="docker")
    parser.add_argument("--suite", default="default", help="a suite's name, or the absolute path of its file")
    options = parser.parse_args()
    missed = False
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.ExitStack() as cleanup:
        for name in OTHER_CACHES:
            os.environ.pop(name, None)
        os.environ.update(LOCKSTEP_CACHE=str(Path(folder, "cache")), HF_HOME=str(Path(folder, "hub")))
        if options.launcher == "docker":
            os.environ["LOCKSTEP_BASE_IMAGE"] = cleanup.enter_context(own_base_image())
        for name, target_s in TARGETS_S.items():
            flags = ["--launcher", options.launcher, "--out", name]
            seconds, code = timed([sys.executable, "-m", "lockstep", "suite", options.suite, *flags])
            problem = f"  FAILED with exit code {code}" if code else "  MISSED" if seconds > target_s else ""
            print(f"{name}: {minutes(seconds)}, against a target of {minutes(target_s)}{problem}", flush=True)
            missed |= bool(problem)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
