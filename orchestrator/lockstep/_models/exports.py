"""Opens what `lockstep compress` exported, as a case that checks its golden outputs."""

import contextlib
import gzip
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

from pydantic import BaseModel, Field, ValidationError

from lockstep._base.cache import build_once, cache_root
from lockstep._base.errors import UsageError
from lockstep._base.files import first_bytes
from lockstep._base.limits import UNPACKED_BYTES
from lockstep._base.text_files import read_text
from lockstep._config.specs import CaseSpec, ShapeRequest
from lockstep._engines.backends import parse_backends
from lockstep._engines.discovery import engines
from lockstep_proto._blobs import file_sha256, inside

FORMAT = 1
MANIFEST = "config.json"
ARCHIVES = (".tar.gz", ".tgz", ".zip")
_MARKS = (MANIFEST, "model.onnx", "outputs.npz")
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)


class _Manifest(BaseModel):
    format: int
    engines: list[str] = []
    # The empty name stands for every other output.
    tolerances: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {}


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            yield from ((x.filename, x.file_size, zipped.open(x)) for x in zipped.infolist() if not x.is_dir())
        return
    with tarfile.open(archive) as tarred:
        for member in tarred:
            if member.isfile() and (content := tarred.extractfile(member)):
                yield member.name, member.size, content
            elif not member.isdir():
                raise ValueError(f"{member.name!r} is a link or a device, not a file")


def is_export(path: Path) -> bool:
    if path.is_dir():
        with contextlib.suppress(OSError):
            return b'"lockstep_version"' in (path / MANIFEST).read_bytes()
    elif path.name.lower().endswith(ARCHIVES):
        with contextlib.suppress(OSError, ValueError, *_DAMAGE):
            return {Path(name).name for name, _, _ in _members(path)} >= {*_MARKS}
    return False


def unpacked(archive: Path) -> Path:
    def unpack(folder: Path) -> None:
        room = UNPACKED_BYTES
        for name, size, content in _members(archive):
            if (room := room - size) < 0:
                raise ValueError(f"it unpacks to more than the limit of {UNPACKED_BYTES >> 30} GiB")
            inside(folder, name).parent.mkdir(parents=True, exist_ok=True)
            with inside(folder, name).open("wb") as file:
                shutil.copyfileobj(content, file)

    first_bytes(archive, "the export")
    try:
        folder = build_once(cache_root() / "models" / f"unpacked-{file_sha256(archive)[:12]}", unpack)
    except _DAMAGE as error:
        raise UsageError(f"{archive} is no archive, or is truncated") from error
    except (ValueError, OSError, RuntimeError) as error:
        raise UsageError(f"{archive} cannot be unpacked: {error}") from error
    # Someone who packs an export by hand puts its folder in.
    return next((path.parent for path in (folder / MANIFEST, *folder.glob(f"*/{MANIFEST}")) if path.exists()), folder)


def _read_manifest(path: Path) -> _Manifest:
    try:
        manifest = _Manifest.model_validate_json(read_text(path, "the export's config"))
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path}: {' '.join([*map(str, first['loc']), first['msg'].lower()])}") from error
    if manifest.format != FORMAT:
        raise UsageError(f"{path} has format {manifest.format}, and this Lockstep reads {FORMAT}: upgrade Lockstep")
    return manifest


def opened(spec: CaseSpec) -> CaseSpec:
    """Points a case at its export's files, if it has one. The user's own inputs or shapes replace the golden ones."""
    path, name = Path(spec.model.source), spec.model.source.lower()
    # PyTorch's files are zip archives too.
    is_packed = name.endswith(ARCHIVES) and (not name.endswith(".zip") or is_export(path)) and not path.is_dir()
    if not is_packed and not (path.is_dir() and (path / MANIFEST).exists() and (path / "inputs.npz").exists()):
        return spec
    folder = unpacked(path) if is_packed else path
    if missing := [name for name in _MARKS if not (folder / name).is_file()]:
        raise UsageError(f"{path} is no export of `lockstep compress`: it lacks {missing[0]}")
    manifest = _read_manifest(folder / MANIFEST)
    tolerances = {name or None: value for name, value in manifest.tolerances.items()}
    spec = spec.updated(
        source=str(folder / "model.onnx"),
        backends=spec.backends or parse_backends(name for name in manifest.engines if name in engines()),
        tolerances=spec.check.tolerances if None in spec.check.tolerances else {**tolerances, **spec.check.tolerances},
    )
    if spec.inputs.sources or spec.inputs.distributions or spec.inputs.shape != ShapeRequest():
        return spec
    return spec.updated(sources=(folder / "inputs.npz",), expected=spec.check.expected or folder / "outputs.npz")
