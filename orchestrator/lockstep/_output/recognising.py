"""Recognises Lockstep's files by their content, where no record lists them.

Version 0.1.0 kept no record, and a folder that is copied may lose its hidden files.
"""

import contextlib
import json
import os
import re
from collections.abc import Container, Iterator
from pathlib import Path

from lockstep_proto._blobs import file_sha256, inside

_SIGNATURES = {
    "report.json": r'\A\{\s*"format": ?1,\s*"lockstep_version"',
    "report.html": r"<title>Lockstep: ",
    "report.md": r"\A## Lockstep: ",
    "report.csv": r"\Acase,verdict,label,engine,",
    "report.xml": r'<testsuites [^>]*name="lockstep"',
    "report.bencher.json": r'\A\{(\}|\n "[^\n]* / [^\n]*": \{\n  "latency": \{\n)',
    "report.benchmark.json": r'\A\[(\]|\s*\{\s*"extra": "Lockstep: )',
    "history.html": r"<title>Lockstep history",
    "bisect.json": r'\A\{\s*"format": ?1,\s*"engine"',
    "locate.json": r'\A\{\s*"format": ?1,\s*"backends"',
    "conformance.json": r'\A\{\s*"format": ?1,\s*"onnx_version"',
    "conformance.md": r"\A### By operator",
    "config.json": r'\A\{\s*"format": ?1,\s*"lockstep_version"',
    "repro.py": r'\A"""Runs model\.onnx on two inference backends, with the engines alone',
    "graph.json": r'\A\{\s*"comp_seq"',
}
# This maps the start of the hash of an export's run.py to the files that its engine adds under fixed names.
_EXPORTS = {
    "2c1a7b0d12b8ecce": (),
    "f525bcc11fedb727": ("model.py", "weights.pt", "native.py"),
    "087ba0989e2e227a": (),
    "5f9ef194f284be75": ("model.mge", "executable.py"),
}


def has_signature(path: Path, name: str) -> bool:
    """Says whether a file starts like the one that Lockstep writes under `name`."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open(encoding="utf-8", errors="replace") as file:
                return bool(re.search(_SIGNATURES[name], file.read(1000)))
    return False


def _export_files(folder: Path, recorded: Container[Path]) -> Iterator[Path]:
    script = folder / "run.py"
    is_unrecorded = script not in recorded and script.is_file() and os.access(script, os.R_OK)
    if not is_unrecorded or (names := _EXPORTS.get(file_sha256(script)[:16])) is None:
        return
    yield from (folder / name for name in ("run.py", "model.json", "inputs.npz", "versions.txt", *names))
    with contextlib.suppress(OSError, ValueError):
        settings = json.loads((folder / "model.json").read_bytes())
        yield from (inside(folder, settings[key]) for key in ("model", "library") if settings.get(key))
        yield from _model_files(folder / "model", settings)


def _model_files(folder: Path, settings: dict[str, object]) -> Iterator[Path]:
    """Yields the files of an export's model/ folder that its model or its settings need."""
    from lockstep._base.errors import UsageError
    from lockstep._base.python_files import with_imports
    from lockstep._onnx.model import load_model

    with contextlib.suppress(UsageError):
        if isinstance(name := settings.get("model"), str):
            yield from (file.path for file in load_model(inside(folder.parent, name)).files)
        elif isinstance(native := settings.get("native"), dict):
            first = inside(folder.parent, native["file"])
            yield from (folder / file.path.relative_to(folder.absolute()) for file in with_imports(first))
            yield inside(folder, native["settings"].get("weights") or first.name)


def _reproducer_files(folder: Path, recorded: Container[Path]) -> Iterator[Path]:
    script = folder / "repro.py"
    if script in recorded or not has_signature(script, "repro.py"):
        return
    saved = re.findall(r"\"saved\": '(outputs-[^'/]+\.npz)'", script.read_text(encoding="utf-8", errors="replace"))
    fixed = ("repro.py", "model.onnx", "model.onnx.data", "inputs.npz", "versions.txt", "outputs-onnx-reference.npz")
    yield from (folder / name for name in (*fixed, *saved))
    for inner in folder.glob("*/"):
        yield from _export_files(inner, recorded)


def _files_of_one_folder(folder: Path, recorded: Container[Path]) -> Iterator[Path]:
    found = [name for name in _SIGNATURES if folder / name not in recorded and has_signature(folder / name, name)]
    yield from (folder / name for name in found)
    if "report.json" in found:
        yield from folder.glob("outputs/[0-9]*-[0-9]*-*.npz")
    if "config.json" in found:
        yield from (folder / name for name in ("model.onnx", "model.onnx.data", "inputs.npz", "outputs.npz"))
        for inner in folder.glob("compiled/*/"):
            yield from _export_files(inner, recorded)


def unrecorded_files(folder: Path, recorded: Container[Path]) -> set[Path]:
    """Returns the files that Lockstep has written into an output folder, other than the recorded ones."""
    found = {
        *_files_of_one_folder(folder, recorded),
        *_files_of_one_folder(folder / "export", recorded),
        *_export_files(folder, recorded),
        *_reproducer_files(folder / "repro", recorded),
    }
    return {path for path in found if path.is_file() and path not in recorded}
