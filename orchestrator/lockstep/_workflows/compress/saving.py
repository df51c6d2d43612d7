"""Writes an export, as a folder or an archive. docs/guides/compress.md describes it."""

import json
import shutil
import tarfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from lockstep import __version__
from lockstep._base.tensor_files import write_npz
from lockstep._engines.backends import Backend
from lockstep._models.exports import ARCHIVES, FORMAT, MANIFEST, is_export
from lockstep._onnx.model import Model
from lockstep._output.folders import check_named_file, check_part, files_below, publishing, replacing_file
from lockstep._render.html import to_html
from lockstep._schema.files import report_json
from lockstep._schema.report import Report
from lockstep._workflows.compress.compiling import Compiler


def _is_archive(target: Path) -> bool:
    return target.name.lower().endswith(ARCHIVES) and not target.is_dir()


def check_target(path: Path) -> None:
    if _is_archive(path):
        check_named_file(path, is_export, "export")
    else:
        check_part(path, "", "export", MANIFEST)


def _without_values(report: Report) -> Report:
    """Leaves out the fingerprints, which hold what the model gave for the user's data."""
    shipped = report.model_copy(deep=True)
    for output in (output for case in shipped.cases for result in case.results for output in result.outputs):
        output.fingerprints = []
    return shipped


def fill(folder: Path, model: Model, compiler: Compiler, backends: Sequence[Backend], report: Report) -> None:
    """Adds the rest to a folder that holds the compiled libraries."""
    assert report.compression
    folder.mkdir(exist_ok=True)
    for index, file in enumerate(model.files):
        shutil.copyfile(file.path, folder / (file.name if index else "model.onnx"))
    write_npz(folder / "inputs.npz", compiler.shipped_inputs)
    write_npz(folder / "outputs.npz", compiler.shipped_outputs)
    manifest = {
        "format": FORMAT,
        "lockstep_version": __version__,
        "engines": [*dict.fromkeys(backend.engine.name for backend in backends if backend.engine)],
        "tolerances": {name or "": value for name, value in compiler.workload.spec.check.tolerances.items()},
        "config": report.compression.config,
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    shipped = _without_values(report)
    (folder / "report.json").write_text(report_json(shipped), encoding="utf-8")
    (folder / "report.html").write_text(to_html(shipped), encoding="utf-8")


def _pack(folder: Path, archive: Path, *, as_zip: bool) -> None:
    paths = {path: path.relative_to(folder).as_posix() for path in files_below(folder)}
    if as_zip:
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
            for path, name in paths.items():
                zipped.write(path, name)
    else:
        with tarfile.open(archive, "w:gz", compresslevel=6) as tarred:
            for path, name in paths.items():
                tarred.add(path, name)


def save(folder: Path, target: Path) -> None:
    check_target(target)
    if _is_archive(target):
        with replacing_file(target) as partial:
            _pack(folder, partial, as_zip=target.suffix.lower() == ".zip")
    else:
        with publishing(target, is_whole_folder=True) as staging:
            copy_export(folder, staging.files)


def copy_export(folder: Path, target: Path) -> None:
    """Copies an export. Unlike shutil.copytree, it stops at the first error and raises that one."""
    for path in files_below(folder):
        (target / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / path.relative_to(folder))
