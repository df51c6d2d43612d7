"""Implements `--export`, which writes a folder in which a backend's timed artifact runs without Lockstep."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from lockstep._base.tensor_files import write_npz
from lockstep._output.folders import check_part, publishing, replacing_file
from lockstep_proto._tensors import Tensors


def file_names(titles: list[str]) -> list[str]:
    """Returns names that are safe on any file system, and distinct even where case does not count."""
    names: dict[str, str] = {}
    for title in titles:
        name = stem = re.sub(r"[^\w.@=-]+", "_", title).lstrip(".-")[:60] or "_"
        while name.lower() in names:
            name = f"{stem}-{len(names) + 1}" if name == stem else f"{name}_"
        names[name.lower()] = name
    return [*names.values()]


def check_export(folder: Path) -> None:
    check_part(folder, "", "export", "run.py")


def save_export(
    folder: Path,
    download: Callable[[Path], None],
    check: Callable[[Path], None],
    packages: Mapping[str, str],
    inputs: Tensors | None,
) -> None:
    """Replaces an earlier export only once `check` has passed on the new one."""
    with publishing(folder, is_whole_folder=True) as staging:
        download(staging.files)
        check(staging.files)
        if inputs is not None:
            write_npz(staging.files / "inputs.npz", inputs)
        staging.write("versions.txt", "".join(f"{name}=={version}\n" for name, version in sorted(packages.items())))


def save_written(path: Path, download: Callable[[Path], None], is_folder: bool) -> None:
    """Saves what an engine's option writes: one file, or the files of a folder."""
    if is_folder:
        with publishing(path) as staging:
            download(staging.files)
    else:
        with replacing_file(path) as partial:
            download(partial.parent)
            next(partial.parent.iterdir()).replace(partial)
