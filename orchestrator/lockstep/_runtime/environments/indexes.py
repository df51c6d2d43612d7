"""Runs the installers with the user's package index and certificate authority."""

import ast
import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE
from typing import Any

from lockstep._base.cache import cache_root, note_growth
from lockstep._base.errors import BackendFailure
from lockstep._base.files import given_path
from lockstep._base.isolated import command_for, result_in
from lockstep._runtime.environments.parallel import raise_if_cancelled

_WHEEL_ARCHITECTURES = {"linux-64": "x86_64", "linux-aarch64": "aarch64"}
_ALL_INDEXES = "unsafe-best-match"


def wheel_platform(platform: str) -> str | None:
    """Returns uv's name for one of conda's platforms."""
    # On arm64, OpenVINO and the GPU wheels need a later glibc than others. This is that of the base image.
    glibc = "2_36" if platform == "linux-aarch64" else "2_28"
    return f"{_WHEEL_ARCHITECTURES[platform]}-manylinux_{glibc}" if platform in _WHEEL_ARCHITECTURES else None


def _pip_config(*arguments: str) -> str:
    command = [sys.executable, "-P", "-m", "pip", "config", *arguments]
    # A pip that is set to be quiet would print no settings.
    variables = {**os.environ, "PIP_QUIET": "0"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = " ".join(f"{done.stdout} {done.stderr}".split())[-400:]
        raise BackendFailure("unavailable", f"pip's configuration cannot be read: {cause}")
    return done.stdout


@functools.lru_cache(1)
def _pip_settings_under(_environment: object) -> dict[str, str]:
    listed = re.findall(r"^([^\s=]+)=(.*)$", _pip_config("list"), re.MULTILINE)
    counts = Counter(key for key, _ in listed)
    # The list is in the order of the files' names, so it does not show which of two wins.
    values = {key: ast.literal_eval(value) if counts[key] == 1 else _pip_config("get", key) for key, value in listed}
    return {
        key.removeprefix(section): " ".join(value.split())
        for section in ("global.", "install.", ":env:.")
        for key, value in values.items()
        if key.startswith(section) and value.strip()
    }


def _pip_settings() -> dict[str, str]:
    """Asks pip for the settings with which it would install, once for each state of the environment."""
    return _pip_settings_under(tuple(os.environ.items()))


def installer_environment() -> dict[str, str]:
    """Returns uv's environment with pip's settings, which uv does not read and most private indexes are set up with."""
    pip = _pip_settings()
    # pip passes over a folder that does not exist, where uv stops.
    links = [one if "://" in one else str(given_path(one, Path.cwd())) for one in pip.get("find-links", "").split()]
    defaults = {
        "UV_DEFAULT_INDEX": "" if "UV_INDEX_URL" in os.environ else pip.get("index-url"),
        "UV_EXTRA_INDEX_URL": pip.get("extra-index-url"),
        # pip chooses among the versions of all its indexes, and uv by default among those of the first that has any.
        "UV_INDEX_STRATEGY": "extra-index-url" in pip and _ALL_INDEXES,
        "UV_FIND_LINKS": ",".join(link for link in links if "://" in link or Path(link).exists()),
        "UV_INSECURE_HOST": pip.get("trusted-host"),
        "SSL_CERT_FILE": pip.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE"),
        "SSL_CLIENT_CERT": pip.get("client-cert"),
        "UV_SYSTEM_CERTS": "1",
        # The caches lie beside the environments, so that their files are hard links.
        "UV_CACHE_DIR": str(cache_root() / "packages" / "uv"),
        "RATTLER_CACHE_DIR": str(cache_root() / "packages" / "conda"),
    }
    return {name: value for name, value in defaults.items() if value} | dict(os.environ)


def merges_indexes() -> bool:
    return installer_environment().get("UV_INDEX_STRATEGY", "").startswith("unsafe")


def index_addresses(default: str) -> list[str]:
    """Returns the indexes in the order in which uv tries them."""
    settings = installer_environment()
    extra = f"{settings.get('UV_INDEX', '')} {settings.get('UV_EXTRA_INDEX_URL', '')}".split()
    last = settings.get("UV_DEFAULT_INDEX") or settings.get("UV_INDEX_URL") or default
    return [re.sub(r"^[\w.-]+=", "", address) for address in (*extra, last)]  # uv allows NAME=ADDRESS.


def _communicate(process: subprocess.Popen[str]) -> tuple[str, str]:
    """Waits for an installer, and kills it if the build is cancelled or interrupted."""
    try:
        while True:
            raise_if_cancelled()
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=0.2)
    finally:
        process.kill()


def _run_installer(command: Sequence[str], purpose: str, stdin: str = "") -> str:
    (cache_root() / "locks").mkdir(parents=True, exist_ok=True)
    note_growth(cache_root() / "packages")
    wrapper = Path(__file__).with_name("die_with_parent.py")
    command = [sys.executable, "-I", "-S", str(wrapper), str(os.getpid()), *command]
    with tempfile.TemporaryFile("w+", encoding="utf-8") as given:
        given.write(stdin)
        given.seek(0)
        # It runs in the cache, so that the settings of whatever project the user is in do not apply.
        with subprocess.Popen(
            command, stdin=given, stdout=PIPE, stderr=PIPE, env=installer_environment(), cwd=cache_root(), text=True
        ) as process:
            output, errors = _communicate(process)
    if process.returncode:
        cause = " ".join(errors.split())[-400:]
        raise BackendFailure("unavailable", f"cannot {purpose}: {cause}", errors[:1000] + errors[1000:][-3000:])
    return output


def uv_pip(*arguments: str, purpose: str, stdin: str = "") -> str:
    from uv import find_uv_bin

    has_no_index = _pip_settings().get("no-index", "").lower() in ("1", "on", "true", "yes", "y", "t")
    command = [find_uv_bin(), "--color=never", "--quiet", "pip", *arguments, *(["--no-index"] if has_no_index else [])]
    return _run_installer(command, purpose, stdin)


def run_conda(action: str, purpose: str, **arguments: object) -> Any:
    output = _run_installer(
        command_for(f"{__package__}.conda:perform"), purpose, json.dumps({"action": action, **arguments})
    )
    try:
        return result_in(output)
    except BackendFailure as failure:
        raise BackendFailure("unavailable", f"cannot {purpose}: {failure.message}", failure.details) from None
