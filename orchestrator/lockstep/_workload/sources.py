"""What a model's name stands for."""

import hashlib
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lockstep._base.cache import build_once, cache_root
from lockstep._base.errors import UsageError
from lockstep._base.files import first_bytes
from lockstep._onnx.model import Model
from lockstep._workload.microbenchmarks import microbenchmark

_FACTORY = re.compile(r"(.+\.py):(\w+)", re.DOTALL)
_WEIGHTS = (".pth", ".pt", ".ckpt", ".safetensors", ".bin")
_FOREIGN = {
    ".engine": "TensorRT", ".trt": "TensorRT", ".param": "ncnn", ".xml": "OpenVINO", ".mlpackage": "Core ML",
    ".tflite": "TensorFlow Lite", ".rknn": "RKNN", ".om": "Ascend", ".dlc": "SNPE",
}  # fmt: skip


@dataclass(frozen=True)
class Source:
    path: Path
    flops: int | None = None
    # Where it is not simply the ONNX file at `path`.
    model: Model | None = None
    # Where its configs and tokenizer may lie.
    folders: Sequence[Path] = ()
    notes: Sequence[str] = ()
    # Whether the ONNX file is Lockstep's own export.
    is_exported: bool = False
    # Of a model from the hub.
    commit: str | None = None


def is_file_name(name: str) -> bool:
    return not name.startswith(("ops:", "hf:"))


def file_of(name: str) -> Path:
    factory = _FACTORY.fullmatch(name)
    return Path(factory[1] if factory else name)


def case_name(name: str) -> str:
    return file_of(name).stem if is_file_name(name) else name.partition(":")[2].partition("@")[0]


def _of_archive(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()} | set(archive.namelist())
    except zipfile.BadZipFile:
        raise UsageError(f"{path} is truncated: it starts like a PyTorch file, and lacks the end of one") from None
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    return "torchscript" if "constants.pkl" in names else None


def format_of(name: str) -> str:
    """By what the file holds, since `.pt` can be any of three things."""
    if not is_file_name(name):
        return "onnx"
    path, suffix = file_of(name), file_of(name).suffix.lower()
    if suffix in _FOREIGN:
        raise UsageError(f"{path} is a model for {_FOREIGN[suffix]}, which Lockstep has no backend for")
    head = first_bytes(path, "the model")
    if _FACTORY.fullmatch(name):
        return "factory"
    if suffix == ".py":
        raise UsageError(f"name the function that builds the model too: {path}:FUNCTION")
    if head.startswith(b"PK") and (kind := _of_archive(path)):
        return kind
    if head.startswith(b"PK") or (suffix in _WEIGHTS and head[:1] != b"\x08"):  # ONNX starts with its version
        raise UsageError(f"{path} holds weights, but no model: run file.py:factory with --weights {path}")
    if suffix == ".pt2":
        raise UsageError(f"{path} is no exported program, or is truncated")
    return "tvm-library" if head.startswith(b"\x7fELF") else "mge" if suffix == ".mge" or head[:3] == b"mgb" else "onnx"


def generated(name: str) -> Source:
    made = microbenchmark(name)
    data = made.model.SerializeToString()

    def save(folder: Path) -> None:
        (folder / "model.onnx").write_bytes(data)

    folder = build_once(cache_root() / "models" / f"{name}-{hashlib.sha256(data).hexdigest()[:12]}", save)
    return Source(folder / "model.onnx", made.flops)
