"""Names the folder that holds a model's compiled code, by everything that the code depends on."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from lockstep_common.cache_entries import SEAL, is_whole, mark_used
from lockstep_common.gpus import gpus
from lockstep_common.host import cpu_features, cpu_name
from lockstep_proto import benchmark_pb2 as pb
from lockstep_proto._blobs import file_sha256
from lockstep_services.server.settings import Settings

_SHARED_FOLDERS = [Path(__file__).parents[1] / name for name in ("server", "worker", "engine_api")]


def _is_source(relative: Path) -> bool:
    return not any(part == "__pycache__" or part.startswith(".") for part in relative.parts)


def source_hashes(engine_folders: Iterable[Path]) -> list[str]:
    """Returns the hash of each file in the engine's folders and in the code that all engines share."""
    return [
        file_sha256(path)
        for folder in (*engine_folders, *_SHARED_FOLDERS)
        for path in sorted(folder.rglob("*"))
        if path.is_file() and _is_source(path.relative_to(folder))
    ]


def cache_folder(
    settings: Settings,
    packages: Mapping[str, str],
    request: pb.PrepareRequest,
    build: pb.PrepareRequest | pb.Bucket,
    options: Mapping[str, str],
    threads: int,
) -> Path:
    """Returns the folder of one of the request's builds, emptied if it is damaged."""
    input_sets = [build.inputs, *(one.inputs for one in request.requests if not request.buckets)]
    layouts = (sorted([one.name, one.dtype, [*one.shape]] for one in inputs) for inputs in input_sets)
    key = [
        [[file.path, file.sha256] for file in build.model.files[1:]],
        [file.sha256 for file in build.model.files[:1]],
        [*dict.fromkeys(map(str, layouts))],
        [build.model.format, sorted(build.model.settings.items())],
        sorted((name, file.sha256) for name, file in request.option_files.items()),
        sorted(build.dims.items()),
        sorted(options.items()),
        [threads, request.device, cpu_name(), sorted(cpu_features())],
        [gpu.name for gpu in gpus()] if request.device.startswith("cuda") else [],
        sorted(packages.items()),
        settings.engine.name,
        source_hashes(settings.engine.source_folders.values()),
    ]
    cache = settings.cache / "compiled" / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    if not all(is_whole(seal.parent) for seal in cache.glob(f"**/{SEAL}")):
        shutil.rmtree(cache, ignore_errors=True)
    mark_used(cache)
    return cache
