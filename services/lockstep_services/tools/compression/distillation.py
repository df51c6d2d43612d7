"""Trains a compressed model to give the original's outputs, one epoch at a time. It needs no labels."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from lockstep_services.engine_api.adapter import Unsupported
from lockstep_services.tools.compression.measures import float_pairs, relative_square
from lockstep_services.tools.compression.rows import Rows

_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "rmsprop": "RMSprop"}
_WARM_UP = 0.05
_STEPS_OF_A_SHORT_EPOCH = 200


def rates_to_try(settings: Mapping[str, Any], error: float, rows: Rows) -> list[float]:
    """Returns the learning rates to try, largest first.

    Steps that repair a pruned model would wreck one that is nearly right, and a short run has no time to recover.
    """
    rate = min(error / 200, 1e-3) * (10 if settings["optimizer"] == "sgd" else 1)
    is_short = rows.count / settings["batch_size"] <= _STEPS_OF_A_SHORT_EPOCH and "lr" not in settings["opt_config"]
    return [rate, rate / 5, rate / 25] if is_short else [rate]


def make_optimizer(student: Any, settings: Mapping[str, Any], rate: float) -> Any:
    kind = getattr(torch.optim, _OPTIMIZERS[settings["optimizer"]])
    try:
        return kind([x for x in student.parameters() if x.requires_grad], **{"lr": rate, **settings["opt_config"]})
    except (TypeError, ValueError) as cause:
        raise Unsupported(f"the optimizer {settings['optimizer']} refuses its settings: {cause}") from cause


def distill_epoch(
    student: Any, teacher: Any, optimizer: Any, rows: Rows, settings: Mapping[str, Any], progress: Callable[[str], None]
) -> None:
    """Trains the student for one epoch.

    It stays in evaluation mode, because dropout and fresh batch statistics would only move it away from the teacher.
    """
    epoch, size, peak = settings["epoch"], settings["batch_size"], optimizer.defaults["lr"]
    order = np.random.default_rng([settings["seed"], epoch]).permutation(rows.count)
    for start in range(0, rows.count, size):
        done = (epoch - 1 + (start + min(size, rows.count - start) / 2) / rows.count) / settings["epochs"]
        for group in optimizer.param_groups:
            group["lr"] = peak * min(done / _WARM_UP, (1 + math.cos(math.pi * done)) / 2)
        batch = rows.take(order[start : start + size].tolist())
        with torch.no_grad():
            targets = teacher(*batch)
        with torch.enable_grad():
            loss: Any = sum(relative_square(x, y) for x, y in float_pairs(student(*batch), targets, rows, batch))
        if not getattr(loss, "requires_grad", False):
            raise Unsupported("no gradient reaches its weights from its outputs, so it cannot be trained")
        if not loss.isfinite():
            raise Unsupported("distilling diverged: lower the optimizer's lr")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if start // size % 10 == 0:
            progress(f"{start} of {rows.count} samples, error {float(loss.detach()) ** 0.5:.3g}")
