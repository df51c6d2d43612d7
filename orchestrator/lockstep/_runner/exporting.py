"""Completes a backend's export for deployment, and tries it in a fresh process."""

import contextlib
import filecmp
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._base.cache import scratch_folder
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.tensor_files import read_npz, write_npz
from lockstep._base.text_files import read_config
from lockstep._data.processors import PROCESSOR_FILES, TOKENIZER_FILES, files_in
from lockstep._onnx.index_ranges import table_size
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.buckets.padding import safe_padding
from lockstep._workload.mix import elements
from lockstep._workload.trials import Trials
from lockstep._workload.workload import Workload
from lockstep_common.padding import Padding, free_axes, shapes_of
from lockstep_proto._tensors import Tensors

_SETTINGS, _ANY_SIZE, _PREPROCESSING, _TRIED = "model.json", "any-size", "preprocessing", ".tried"


def _index_ranges(workload: Workload) -> dict[str, list[int]]:
    """Returns the half-open range of each input that looks up a table. Only data that counts from the end may do so."""
    found = {}
    for spec in workload.model.inputs:
        if size := table_size(workload.model.graph, spec.name):
            is_negative = any((inputs[spec.name] < 0).any() for inputs in (*workload.input_sets, *workload.requests))
            found[spec.name] = [-size if is_negative else 0, size]
    return found


def _preprocessing_files(workload: Workload) -> Iterator[tuple[str, bytes]]:
    config = read_config(workload.folders, "config.json")
    for path in files_in(workload.folders, (*PROCESSOR_FILES, *TOKENIZER_FILES)):
        # Another program's config.json may lie beside a model, and hold anything.
        if path.name != "config.json" or config.keys() & {"model_type", "architecture"}:
            yield path.name, path.read_bytes()
    used = workload.batches.encoder.files if workload.batches else {}
    yield from ((name, text.encode()) for name, text in used.items())


def _read(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / _SETTINGS).read_bytes()))


def _write(folder: Path, settings: Mapping[str, Any]) -> None:
    (folder / _SETTINGS).write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")


def _share_model(folder: Path, inner: Path) -> None:
    """Removes from a further build what the export has already."""
    for script in ("run.py", "engine.py", "padding.py"):
        (inner / script).unlink()
    names = [path.relative_to(inner) for path in inner.glob("model/**/*") if path.is_file()]
    settings = _read(inner)
    if "model" in settings and not any(filecmp.cmpfiles(inner, folder, names, shallow=False)[1:]):
        shutil.rmtree(inner / "model")
        _write(inner, settings | {"model": f"../{settings['model']}"})


class Exporter:
    """Its methods raise BackendFailure."""

    def __init__(self, run: BackendRun, workload: Workload, trials: Trials | None) -> None:
        """Without `trials`, the export takes only the sizes that were timed."""
        assert run.session
        self._run, self._session, self._workload, self._trials = run, run.session, workload, trials
        answered = {answer.input_set for answer in run.answers}
        self._resized = [index for index in workload.resized_sets if index in answered and trials]
        # The export takes these input sets, each of which stands for a size.
        self._sets = [0]
        # These are its outputs from a fresh process, by input set.
        self.outputs: dict[int, Tensors] = {}

    def save(self, folder: Path) -> None:
        self._session.export(folder)
        if not self._run.opener.takes_requests:
            return  # The service's release writes a script of its own, which reads none of the rest.
        workload, settings = self._workload, _read(folder)
        buckets = self._run.opener.buckets
        settings["index_ranges"] = _index_ranges(workload)
        if workload.mix:
            by_size = sorted(range(workload.given_sets), key=lambda x: elements(shapes_of(workload.input_sets[x])))
            self._sets += [by_size[0], by_size[len(by_size) // 2], by_size[-1]]
        if settings["free_axes"] == "all":
            self._sets += self._resized
        elif self._resized and not buckets and self._save_any_size(folder):
            settings["further_builds"] = [_ANY_SIZE]
        elif padding := buckets.padding if buckets else self._padding_for_shorter():
            settings["padding"] = padding
        _write(folder, settings)
        for name, content in _preprocessing_files(workload):
            (folder / _PREPROCESSING).mkdir(exist_ok=True)
            (folder / _PREPROCESSING / name).write_bytes(content)

    def _save_any_size(self, folder: Path) -> bool:
        """Adds a build in which every size that the user has left open stays symbolic, if the engine makes one."""
        workload, opener = self._workload, self._run.opener
        if opener.rewrite or opener.artifact.format != "onnx":
            return False
        model = workload.other_models.get(self._run.label) or workload.unfolded or workload.model
        requests = [workload.input_sets[index] for index in dict.fromkeys([*self._sets, *self._resized])]
        try:
            with opener.open_symbolic(requests, model.onnx, tunes=False) or contextlib.nullcontext() as session:
                if not session:
                    return False
                session.export(folder / _ANY_SIZE)
        except BackendFailure as failure:
            if failure.status not in ("unsupported", "error"):
                raise
            return False
        _share_model(folder, folder / _ANY_SIZE)
        self._sets += self._resized
        return True

    def _padding_for_shorter(self) -> Padding | None:
        """Lets a build of one shape take smaller inputs, if the second size shows that padding changes nothing."""
        workload, first = self._workload, shapes_of(self._workload.input_sets[0])
        model = workload.other_models.get(self._run.label) or workload.unfolded or workload.model
        fills = workload.batches.encoder.fills if workload.batches else {}
        for index in self._resized if not workload.mix else ():
            assert self._trials
            inputs = workload.input_sets[index]
            axes = free_axes([first, shapes_of(inputs)])
            if padding := safe_padding(model, [inputs], [first], axes, fills, self._trials):
                self._sets.append(index)
                return padding
        return None

    def try_script(self, folder: Path) -> None:
        """Has the service run the finished export on an input set of each kind of size that it takes."""
        session = self._session
        if session.prepared.cannot_run or self._run.backend.needs_host or not self._run.opener.takes_requests:
            return
        paths = sorted((one for one in folder.rglob("*") if one.is_file()), key=lambda one: one != folder / "run.py")
        files = [ArtifactFile.of(path, path.relative_to(folder).as_posix()) for path in paths]
        with scratch_folder() as scratch:
            for index in dict.fromkeys(self._sets):
                write_npz(scratch / f"{index}.npz", session.as_taken(self._workload.input_sets[index]))
                files.append(ArtifactFile.of(scratch / f"{index}.npz", f"{_TRIED}/{index}.npz"))
            results = scratch / "outputs"
            session.client.transform(
                "try_export", Artifact("export", files), {"inputs": _TRIED}, results, lambda _: None
            )
            for index in self._sets:
                try:
                    self.outputs[index] = read_npz(results / f"{index}.npz", "the outputs of run.py")
                except UsageError as error:
                    raise BackendFailure("error", str(error)) from error
