"""Fetches `hf:OWNER/NAME[/FILE.onnx][@REVISION]`: a repository's ONNX file, or its checkpoint exported to ONNX."""

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._base.cache import cache_root, fingerprint
from lockstep._base.diagnostics import Note
from lockstep._base.errors import BackendFailure, UsageError, choices, is_disk_full
from lockstep._base.progress import Progress
from lockstep._base.text_files import read_config
from lockstep._data.processors import PROCESSOR_FILES, TOKENIZER_FILES
from lockstep._models.sources import Source
from lockstep._models.transforms import exporter, transformed
from lockstep._onnx.model import external_locations
from lockstep._runtime.pool import ServicePool

_ONNX = ("onnx/model.onnx", "model.onnx")
FOR_DATA = (*PROCESSOR_FILES, *TOKENIZER_FILES)
# This stands in place of an ONNX file's name, where only the checkpoint will do.
_WEIGHTS = "model.safetensors"


class Offline(Exception):
    """Reports that a model is not in the cache, and the hub cannot be reached."""


@dataclass(frozen=True)
class _Snapshot:
    # This is a folder in the hub's cache, which is named after the commit.
    folder: Path
    # These are the files that Lockstep needs. The first is the one to open.
    names: Sequence[str]

    @property
    def is_whole(self) -> bool:
        return all((self.folder / name).is_file() for name in self.names)


def _parts(index: Path) -> list[str]:
    """Names the files of a checkpoint that is saved in several."""
    files = read_config([index.parent], index.name).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(name, str) for name in files.values()):
        raise UsageError(f"{index} has no weight_map that names the checkpoint's files")
    return sorted(set(files.values()))


def _needed_files(names: Sequence[str], fetch: Callable[[str], Path], file: str | None) -> list[str]:
    """Returns a repository's ONNX file with its external data, or else its weights, or else nothing."""
    beside = [name for name in FOR_DATA if name in names]
    if file != _WEIGHTS and (onnx_file := file or next((name for name in _ONNX if name in names), None)):
        data = (posixpath.join(posixpath.dirname(onnx_file), one) for one in external_locations(fetch(onnx_file)))
        return [onnx_file, *map(posixpath.normpath, data), *beside]
    if "config.json" in names and "model.safetensors" in names:
        return [*beside, "model.safetensors"]
    if "config.json" in names and (index := "model.safetensors.index.json") in names:
        return [*beside, index, *_parts(fetch(index))]
    return []


def _download(repository: str, revision: str | None, file: str | None, check: Callable[[Path], None]) -> _Snapshot:
    import huggingface_hub as hub

    names, folders = hub.list_repo_files(repository, revision=revision), list[Path]()

    def fetch(name: str) -> Path:
        if name not in names:
            advice = choices(name, (one for one in names if one.endswith(".onnx")))
            detail = f": {advice}" if name == file else ", which its model refers to"
            raise UsageError(f"hf:{repository} lacks {name}{detail}")
        # All files come from the commit of the first, even if the branch moves meanwhile.
        path = Path(hub.hf_hub_download(repository, name, revision=folders[0].name if folders else revision))
        folders.append(path.parents[name.count("/")])
        return path

    # The small files come first, so that a model in the hub's cache never lacks its configs.
    for name in (name for name in FOR_DATA if name in names):
        fetch(name)
    if folders:
        check(folders[0])
    if not (needed := _needed_files(names, fetch, file)):
        if file == _WEIGHTS:
            raise UsageError(f"hf:{repository} has no config.json with safetensors weights")
        fault = f"hf:{repository} has neither onnx/model.onnx nor a config.json with safetensors weights"
        other = next((name for name in names if name.endswith(".onnx")), None)
        raise UsageError(f"{fault}: name a file, as in hf:{repository}/{other}" if other else fault)
    for name in needed:
        fetch(name)
    return _Snapshot(folders[0], needed)


def _in_hubs_cache(repository: str, revision: str | None, file: str | None) -> _Snapshot | None:
    """Finds what any program has downloaded before."""
    from huggingface_hub import try_to_load_from_cache

    for name in ["config.json"] if file == _WEIGHTS else [file] if file else (*_ONNX, "config.json"):
        if isinstance(path := try_to_load_from_cache(repository, name, revision=revision), str):
            folder = Path(path).parents[name.count("/")]
            names = [one.relative_to(folder).as_posix() for one in folder.rglob("*") if one.is_file()]
            found = _Snapshot(folder, _needed_files(names, folder.joinpath, file))
            return found if found.names and found.is_whole else None
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _after_failure(error: Exception, repository: str, revision: str | None, file: str | None) -> _Snapshot:
    """Returns a cached copy, or raises. Only a hub that cannot be reached at all is a reason to skip a case."""
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    if isinstance(error, UsageError) or is_disk_full(error):
        raise error
    if isinstance(error, errors.RevisionNotFoundError):
        raise UsageError(f"hf:{repository} has no revision {revision}") from error
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        raise UsageError(f"hf:{repository} does not exist, or needs a token (HF_TOKEN)") from error
    if cached := _in_hubs_cache(repository, revision, file):
        return cached
    answers = [getattr(getattr(cause, "response", None), "status_code", None) for cause in _causes(error)]
    if status := next(filter(None, answers), None):
        raise BackendFailure("error", f"cannot download {repository}: the hub answered HTTP {status}") from error
    message = f"cannot download {repository}: {str(error).strip().partition(chr(10))[0][:120]}"
    no_connection = (errors.OfflineModeIsEnabled, httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
    if any(isinstance(cause, no_connection) for cause in _causes(error)):
        raise Offline(message) from error
    raise BackendFailure("error", message) from error


def _snapshot(
    repository: str,
    revision: str | None,
    file: str | None,
    progress: Progress,
    check: Callable[[Path], None] = lambda _: None,
) -> _Snapshot:
    # Asking the hub again would cost a round trip, and could change the model between two runs.
    where = [os.environ.get(name) for name in ("HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE")]
    key = fingerprint(repository, revision, FOR_DATA, where, *filter(None, [file]))
    record = cache_root() / "models" / f"hub-{key}.json"
    with contextlib.suppress(OSError, ValueError):
        folder, names = json.loads(record.read_bytes())
        if (known := _Snapshot(Path(folder), names)).is_whole:
            return known
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        with progress.step(f"Downloading {repository}"):
            found = _download(repository, revision, file, check)
    except Exception as error:
        found = _after_failure(error, repository, revision, file)
        progress.say(f"Using the copy of {repository} in Hugging Face's cache, since the hub gave none.")
        return found
    record.parent.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps([str(found.folder), found.names]), encoding="utf-8")
    return found


def _checkpoint(snapshot: _Snapshot) -> Artifact:
    names = (name for name in snapshot.names if name in PROCESSOR_FILES or name not in FOR_DATA)
    return Artifact("huggingface", [ArtifactFile.of(snapshot.folder / name) for name in names])


def checkpoint_in(folder: Path) -> Artifact:
    """Returns the checkpoint that transformers has saved in a folder."""
    found = _Snapshot(folder, _needed_files([path.name for path in folder.iterdir()], folder.joinpath, _WEIGHTS))
    if not (found.names and found.is_whole):
        raise UsageError(f"{folder} lacks {_WEIGHTS}, or one of the parts that its index names")
    return _checkpoint(found)


def checkpoint_on_hub(name: str, check: Callable[[Path], None], progress: Progress) -> tuple[Path, Artifact]:
    """Returns a repository's folder and checkpoint. `check` gets the folder before the weights are downloaded."""
    repository, _, revision = name.partition("@")
    snapshot = _snapshot(repository, revision or None, _WEIGHTS, progress, check)
    check(snapshot.folder)
    return snapshot.folder, _checkpoint(snapshot)


def fetch_from_hub(name: str, services: ServicePool, progress: Progress) -> Source:
    if not (parts := re.fullmatch(r"(?:([^@/]+/[^@/]+)/([^@]+\.onnx)|([^@]+))(?:@(.+))?", name)):
        raise UsageError(f"hf:{name}: write hf:OWNER/NAME, hf:OWNER/NAME@REVISION or hf:OWNER/NAME/FILE.onnx")
    repository, checkpoint = parts[1] or parts[3], None
    snapshot = _snapshot(repository, parts[4], parts[2], progress)
    folder, is_exported = snapshot.folder, not snapshot.names[0].endswith(".onnx")
    path = folder / snapshot.names[0]
    notes = []
    if is_exported:
        checkpoint, title = _checkpoint(snapshot), f"Exporting {repository} to ONNX"
        path = transformed(exporter(), "export", checkpoint, {}, services, progress, title) / "model.onnx"
        notes = [Note.FROM_SERVICE.of(message=text) for text in json.loads(path.with_name("notes.json").read_bytes())]
    return Source(
        path, folders=[folder], notes=notes, is_exported=is_exported, commit=folder.name, checkpoint=checkpoint
    )


def is_causal(config: Mapping[str, Any]) -> bool:
    names = config.get("architectures") or []
    is_decoder = any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    return is_decoder and not config.get("is_encoder_decoder")
