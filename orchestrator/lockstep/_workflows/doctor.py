"""Checks what this machine can run and what would spoil its timings. It changes nothing."""

import os
import shutil
from collections.abc import Iterator

from lockstep._base.cache import cache_root
from lockstep._base.errors import BackendFailure
from lockstep._base.progress import Progress
from lockstep._base.text import listed
from lockstep._engines.backends import default_backends
from lockstep._engines.discovery import engines
from lockstep._engines.gpu_support import why_unsuitable
from lockstep._runtime.environments.images import find_base_image
from lockstep._runtime.launchers.choice import Launcher
from lockstep._runtime.launchers.containers import DockerLauncher, connect
from lockstep._runtime.launchers.local import LocalLauncher
from lockstep_common.gpus import gpus
from lockstep_common.host import describe_host

# A finding has a level (ok, note or fail), a subject and a text.
Finding = tuple[str, str, str]

_NEEDED_GB = 15


def _machine() -> Iterator[Finding]:
    host = describe_host()
    yield "ok", "cpu", f"{host['cpu']}; {host['cores']} threads by default"
    if host["cpu_quota"]:
        yield "note", "quota", f"{host['cpu_quota']:g} CPUs; throttling adds noise, so prefer a cpuset"
    if (load := os.getloadavg()[0]) > 0.5:
        yield "note", "load", f"{load:.1f} over the last minute; other work adds noise to timings"


def _cache() -> Finding:
    nearest = next(folder for folder in (cache_root(), *cache_root().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        return "fail", "cache", f"{cache_root()} is not writable; set LOCKSTEP_CACHE to a folder that is"
    free_gb = shutil.disk_usage(nearest).free / 1e9
    lack = f"; the default engines need about {_NEEDED_GB} GB" if free_gb < _NEEDED_GB else ""
    return "note" if lack else "ok", "cache", f"{cache_root()}, {free_gb:.0f} GB free{lack}"


def _engines(launchers: list[Launcher]) -> Iterator[Finding]:
    for backend in default_backends():
        try:
            ready = [launcher.name for launcher in launchers if launcher.is_built(backend)]
        except BackendFailure as failure:
            yield "note", backend.label, failure.message
        else:
            state = f"ready for {listed(ready)}" if ready else "set up on first use"
            yield "ok", backend.label, f"{backend.version}, {state}"


def _gpus() -> Iterator[Finding]:
    if not (present := gpus()):
        yield "ok", "gpu", "none that NVIDIA's driver offers; only --device cuda needs one"
    for number, gpu in enumerate(present):
        facts = f"{gpu.name}, compute capability {gpu.capability}, driver for CUDA {gpu.driver_cuda}"
        yield "ok", f"cuda:{number}", f"{facts}; runs on it are experimental"
        for name, engine in engines().items():
            if not engine.cuda or "cuda" not in engine.devices:
                continue
            subject = f"{name} on cuda:{number}"
            if reason := why_unsuitable(engine.cuda, gpu):
                yield "note", subject, reason
            elif engine.cuda.needs_jit(gpu):
                first = f"run once with -b {name}:jit --timeout 7200"
                yield "note", subject, f"it has no code after compute capability {engine.cuda.newest_gpu}: {first}"
            else:
                yield "ok", subject, f"the driver and the GPU suit its CUDA {engine.cuda.version}"


def check_machine() -> Iterator[Finding]:
    yield from _machine()
    yield _cache()
    launchers: list[Launcher] = [LocalLauncher(Progress())]
    try:
        client = connect()
        yield "ok", "docker", f"engine {client.version()['Version']}"
        if find_base_image(client, pull=False):
            launchers.insert(0, DockerLauncher(Progress()))
        else:
            yield "note", "base image", "pulled on first use; without a registry, run `make base-image`"
    except BackendFailure as failure:
        yield "note", "docker", f"{failure}; runs use the local launcher"
    yield from _engines(launchers)
    yield from _gpus()
