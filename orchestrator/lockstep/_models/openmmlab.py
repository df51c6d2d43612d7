"""Loads `mm:CONFIG.py`. An OpenMMLab config is Python code, so services read it and build its model."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.files import first_bytes
from lockstep._base.python_files import with_bases
from lockstep._config.specs import CaseSpec
from lockstep._config.values import file_of
from lockstep._data.mm_pipelines import Config, at, config_preprocessing
from lockstep._engines.backends import Backend
from lockstep._engines.discovery import engines_and_tools
from lockstep._models.native import load_native
from lockstep._models.sources import Source
from lockstep._models.transforms import transformed
from lockstep._runtime.pool import ServicePool

_SIDE = 224
# These are the sizes of the data sets whose configs have no step that resizes.
_DATA_SET_SHAPES = {"CIFAR10": (3, 32, 32), "CIFAR100": (3, 32, 32), "MNIST": (1, 28, 28), "FashionMNIST": (1, 28, 28)}


def _by_tool(
    tool: str, name: str, path: Path, source: Artifact, options: dict[str, str], services: ServicePool
) -> Path:
    engine = engines_and_tools()[tool]
    backend = Backend(tool, tool, engine, engine.version)
    title = f"{'Building' if name == 'build' else 'Reading'} {path}"
    try:
        return transformed(backend, name, source, options, services, services.progress, title)
    except BackendFailure as failure:
        if failure.status == "unsupported":
            raise UsageError(f"{path}: {failure.message}") from failure
        raise


def read_config(path: Path, overrides: Sequence[str], services: ServicePool, tool: str = "mmengine") -> Config:
    """Only the tool mmpretrain can follow a base that lies in that package."""
    source = Artifact("mmengine", with_bases(path, package=tool))
    folder = _by_tool(tool, "configs", path, source, {"overrides": json.dumps(overrides)}, services)
    config: Config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    return config


def _image_shape(spec: CaseSpec, config: Config, size: tuple[int, int] | None) -> Sequence[int]:
    if given := next(iter(spec.inputs.shape.shapes.values()), None):
        return given[1:]
    natural = _DATA_SET_SHAPES.get(str(at(config, "test_dataloader.dataset.type")), (3, _SIDE, _SIDE))
    return at(config, "model.backbone.in_channels") or natural[0], *(size or natural[1:])


def build_from_config(spec: CaseSpec, backends: Sequence[Backend], services: ServicePool) -> Source:
    path, weights, notes = file_of(spec.model.source), spec.model.weights, list[Diagnostic]()
    files, settings = with_bases(path, package="mmpretrain"), {}
    if weights:
        first_bytes(weights, "the checkpoint")
        settings["weights"] = weights.name
        files.append(files[0].neighbour(weights))
    else:
        notes.append(Note.RANDOM_WEIGHTS.of())
    config = read_config(path, spec.model.config_overrides, services, "mmpretrain")
    images = config_preprocessing(config, notes)
    shape = _image_shape(spec, config, spec.inputs.images.over(images).size)
    options = {"overrides": json.dumps(spec.model.config_overrides), "shape": json.dumps(shape)}
    folder = _by_tool("mmpretrain", "build", path, Artifact("mmengine", files, settings), options, services)
    model, more = load_native(spec, "pt2", backends, services, folder / "model.pt2")
    model = replace(model, identity=ArtifactFile.digest_of(files))
    return Source(path, model=model, notes=[*notes, *more], is_exported=bool(model.files), images=images)
