"""Tells what kind of model a name stands for."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath

from lockstep._base.artifacts import Artifact
from lockstep._base.diagnostics import Diagnostic
from lockstep._base.errors import UsageError
from lockstep._base.files import first_bytes
from lockstep._config.preprocessing import Preprocessing
from lockstep._config.specs import CaseSpec
from lockstep._config.values import FUNCTION_IN_FILE, OPENMMLAB, file_of, is_file_name
from lockstep._engines.discovery import model_formats
from lockstep._models.microbenchmarks import microbenchmark
from lockstep._onnx.model import Model
from lockstep._onnx.text_syntax import stored

_WEIGHTS = (".pth", ".pt", ".ckpt", ".safetensors", ".bin")
_FOREIGN = {
    ".engine": "TensorRT", ".trt": "TensorRT", ".param": "ncnn", ".mlpackage": "Core ML",
    ".tflite": "TensorFlow Lite", ".rknn": "RKNN", ".om": "Ascend", ".dlc": "SNPE",
}  # fmt: skip


class WeightsOnly(UsageError):
    """Reports a file that holds a model's weights without the model."""


@dataclass(frozen=True)
class Source:
    path: Path
    # A generated model has these sizes built in.
    sizes: Mapping[str, int] = field(default_factory=dict)
    # This is set where the model is not simply the ONNX file at `path`.
    model: Model | None = None
    # Its configs and its tokenizer may lie in these folders.
    folders: Sequence[Path] = ()
    notes: Sequence[Diagnostic] = ()
    # This says whether the ONNX file is Lockstep's own export.
    is_exported: bool = False
    # This is set for a model from the hub.
    commit: str | None = None
    # This is the checkpoint from the hub that the ONNX file was exported from.
    checkpoint: Artifact | None = None
    # This is the model's own preprocessing, where no config in `folders` gives it.
    images: Preprocessing | None = None

    def applied_to(self, spec: CaseSpec) -> CaseSpec:
        return spec.updated(config_images=asdict(self.images)) if self.images else spec


def _members(archive: Path) -> set[str]:
    try:
        with zipfile.ZipFile(archive) as zipped:
            names = {name.partition("/")[2] for name in zipped.namelist()} | set(zipped.namelist())
        return names | {str(folder) for name in names for folder in PurePosixPath(name).parents}
    except zipfile.BadZipFile:
        raise UsageError(f"{archive} is truncated: it starts like a PyTorch file, and lacks the end of one") from None


def format_of(name: str) -> str:
    """Tells the format by what the file holds, since `.pt` can be any of three things."""
    # A checkpoint is exported to ONNX, whether it lies on the hub or in a folder.
    if not is_file_name(name) or (Path(name) / "config.json").is_file():
        return "onnx"
    if name.startswith(OPENMMLAB):  # A service turns the config into an exported program.
        return "pt2"
    path, suffix, formats = file_of(name), file_of(name).suffix.lower(), model_formats()
    by_suffix = [kind for kind, one in formats.items() if suffix in one.suffixes]
    if suffix in _FOREIGN and not by_suffix:
        raise UsageError(f"{path} is a model for {_FOREIGN[suffix]}, which Lockstep has no backend for")
    head = first_bytes(path, "the model")
    if FUNCTION_IN_FILE.fullmatch(name):
        return next(kind for kind, one in formats.items() if one.is_factory)
    if suffix == ".py":
        raise UsageError(
            f"name the function that builds the model too, as {path}:FUNCTION, or give a config as mm:{path}"
        )
    members = _members(path) if head.startswith(b"PK") else set()
    for kind, one in formats.items():
        if members & {*one.members} or (one.magic and head.startswith(one.magic.encode("latin-1"))):
            return kind
    if by_suffix:
        return by_suffix[0]
    if members or (suffix in _WEIGHTS and head[:1] != b"\x08"):  # ONNX starts with its version.
        raise WeightsOnly(
            f"{path} holds weights, but no model: run file.py:factory or mm:CONFIG.py with --weights {path}"
        )
    if suffix == ".pt2":
        raise UsageError(f"{path} is no exported program, or is truncated")
    return "onnx"


def generated(name: str, dims: Mapping[str, int]) -> Source:
    made = microbenchmark(name, dims)
    return Source(stored(name, made.model), made.sizes)
