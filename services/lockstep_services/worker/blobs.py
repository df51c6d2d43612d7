"""Reads the tensors that the server hands to a worker, and stores what goes back under its hash."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from lockstep_proto._blobs import file_sha256
from lockstep_proto._tensors import DTYPES, Array, array_sha256, decode, encode
from lockstep_services.engine_api.adapter import Unsupported
from lockstep_services.worker import messages


def read_tensors(tensors: list[messages.TensorFile]) -> dict[str, Array]:
    return {t["name"]: decode(Path(t["path"]).read_bytes(), t["dtype"], t["shape"]).copy() for t in tensors}


def write_tensor(name: str, array: Array, blobs: Path) -> messages.TensorBlob:
    if getattr(getattr(array, "dtype", None), "name", "") not in DTYPES:
        raise Unsupported(f"output {name!r} is no tensor of numbers or booleans")
    sha256 = array_sha256(array)
    if not (blobs / sha256).exists():
        partial = Path("output.partial")
        partial.write_bytes(encode(array))
        partial.rename(blobs / sha256)
    return {"name": name, "dtype": array.dtype.name, "shape": list(array.shape), "sha256": sha256}


def store_files(folder: Path, paths: Iterable[Path], blobs: str) -> list[messages.FileBlob]:
    """Moves files into the folder of blobs, and returns their relative paths and hashes."""
    files: list[messages.FileBlob] = []
    for path in paths:
        files.append({"path": path.relative_to(folder).as_posix(), "sha256": file_sha256(path)})
        shutil.move(path, Path(blobs) / files[-1]["sha256"])
    return files
