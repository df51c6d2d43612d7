"""Turns a user's loaders into the pipeline's data."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lockstep._base.errors import UsageError
from lockstep._config.specs import CaseSpec
from lockstep._onnx.model import Model
from lockstep._runtime.pool import ServicePool
from lockstep._workflows.compress.data import Dataset, rows_of, spool
from lockstep._workflows.compress.pipeline import Data
from lockstep_msc._calling import Convention
from lockstep_msc._config import Config, MSCStage
from lockstep_proto._tensors import Tensors

# The samples are drawn from this many times as many, so that a loader without end will do for calibration.
_READ_FOR_EACH_CALIBRATED = 16


def _rows(stage: str, config: Config, convention: Convention, labels: list[Any]) -> Iterator[Tensors]:
    for item in config.loaders[stage]():
        may_have_labels = stage == MSCStage.TEST and isinstance(item, list | tuple) and len(item) == 2
        if may_have_labels and (len(config.inputs) == 1 or isinstance(item[0], Mapping | list | tuple)):
            labels += torch.as_tensor(item[1]).tolist()
            item = item[0]
        try:
            tensors = convention.from_loader(item)
        except UsageError as error:
            raise UsageError(f"the loader of {stage}: {error}") from error
        yield from rows_of(convention.arrays(tensors), len(tensors[0]))


def load_data(
    config: Config, convention: Convention, spec: CaseSpec, model: Model, scratch: Path, services: ServicePool
) -> Data:
    """Reads each loader once, onto the disk, so that every stage sees the same samples."""

    def read(stage: str, limit: int | None = None) -> Dataset | None:
        if stage not in config.loaders:
            return None
        title, labels = f"the loader of {stage}", list[Any]()
        rows = spool(itertools.islice(_rows(stage, config, convention, labels), limit), scratch / stage, title)
        if not rows.count:
            raise UsageError(f"{title} yields nothing")
        if labels and len(labels) != rows.count:
            raise UsageError(f"{title} yields {len(labels)} labels for {rows.count} samples")
        own = spec.updated(sources=(rows.arrays(),), min_accuracy=None, max_drop=None)
        if labels:
            np.save(scratch / stage / "labels.npy", labels)
            own = own.updated(labels=scratch / stage / "labels.npy")
        return Dataset(title, own, model, [], services, [])

    calibration = read(MSCStage.PREPARE, _READ_FOR_EACH_CALIBRATED * config.recipe.calibration_samples)
    train = read(MSCStage.DISTILL) if config.recipe.distill or not calibration else None
    return Data(calibration, train or calibration, read(MSCStage.TEST))
