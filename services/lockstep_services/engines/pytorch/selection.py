"""Tries each of PyTorch's optimisations on a model, and keeps those that are faster and compute the same."""

import contextlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from lockstep_services.engine_api import Build, Job
from lockstep_services.engine_api.adapter import last_line
from lockstep_services.engine_api.timing import time_calls
from lockstep_services.engines.pytorch import optimising
from lockstep_services.engines.pytorch.native import named_tensors

# Entering inference mode for each call would cost a small model more than it saves, so the worker stays in it.
INFERENCE_MODE = contextlib.ExitStack()
# A step is timed for this long, within these numbers of rounds, unless it halves the time.
_BUDGET_MS = 1000
_FEWEST_ROUNDS = 5
_MOST_ROUNDS = 15
_TURN_MS = 2.0
# An optimisation may move an output by this share of its norm, and one of half precision by the second.
_TOLERANCE = 1e-4
_HALF_TOLERANCE = 1e-2
# Rounding may exceed those in a sensitive model, but only a fault moves an output this far.
_FAULT = 0.1


@dataclass
class Selection:
    steps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)


def _error(found: Any, wanted: Any) -> float:
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return math.inf
    found, wanted = found.double(), wanted.double()
    differs = (found != wanted) & ~(found.isnan() & wanted.isnan())
    error = (found - wanted)[differs].norm() / wanted[wanted.isfinite()].norm()
    return float(error.nan_to_num(math.inf)) if differs.any() else 0.0


def _time_ratio(call: Callable[[], object], swaps: Sequence[optimising.Swap]) -> float:
    """Returns the time with the swaps, which are in place, divided by that without.

    Other load only ever adds time, so the fastest turn of each side counts.
    """
    [first_ms] = time_calls(call, 1, 1)
    calls = max(round(_TURN_MS / first_ms), 1)
    with_them = without = math.inf
    for _ in range(min(max(round(_BUDGET_MS / first_ms / 2), _FEWEST_ROUNDS), _MOST_ROUNDS)):
        with_them = min(with_them, *time_calls(call, 1, calls))
        optimising.exchange(swaps)
        without = min(without, *time_calls(call, 1, calls))
        optimising.exchange(swaps)
        if with_them < without / 2:
            break
    return with_them / without


def _select(model: Any, examples: Sequence[Sequence[Any]]) -> Selection:
    """A step is timed on the first example, and must be right on all."""
    inputs = examples[0]

    def call(tensors: Sequence[Any] = inputs) -> Any:
        # A model may write into its inputs.
        result = model(*(one.clone() for one in tensors))
        if any(one.is_cuda for one in tensors):  # Otherwise only the launches of its kernels would be timed.
            torch.cuda.synchronize()
        return result

    def outputs() -> list[Any]:
        return [one.clone() for tensors in examples for one in named_tensors(call(tensors)).values()]

    chosen = Selection()
    wanted = outputs()
    for name, step in optimising.STEPS.items():
        swaps, is_kept = [], False
        try:
            optimising.exchange(swaps := step(model, [one.clone() for one in inputs]))
            if not swaps:
                continue
            errors = [_error(*pair) for pair in zip(outputs(), wanted, strict=True)]
            limits = [_HALF_TOLERANCE if one.element_size() == 2 else _TOLERANCE for one in wanted]
            limits = [_FAULT] * len(wanted) if isinstance(model, optimising.Autocast) else limits
            if any(error > limit for error, limit in zip(errors, limits, strict=True)):
                chosen.notes.append(f"ran without {name}, which moved its result by a rel_rms of {max(errors):.2g}")
                chosen.fallbacks += [name] if max(errors) > _FAULT else []
            else:
                is_kept = _time_ratio(call, swaps) < 1
        except Exception as error:
            # A model may rely on the usual layout, as `view` does.
            chosen.notes.append(f"ran without {name}, with which the model fails: {last_line(error)[:200]}")
        if is_kept:
            chosen.steps.append(name)
        else:
            optimising.exchange(swaps)
    return chosen


def _apply_best(job: Job, model: Any, examples: Sequence[Sequence[Any]], build: Build) -> Selection:
    """The choice is cached, so that every worker runs the same."""

    def choose(folder: Path) -> None:
        job.progress("trying PyTorch's optimisations")
        (folder / "selection.json").write_text(json.dumps(asdict(_select(model, examples))))

    folder, build.cached = job.cached("optimisations", choose)
    chosen = Selection(**json.loads((folder / "selection.json").read_text()))
    if build.cached:
        optimising.apply(model, examples[0], chosen.steps)
    return chosen


def optimise(job: Job, model: Any, examples: Sequence[Sequence[Any]], build: Build) -> list[str]:
    """Optimises a model in place, and returns the steps, which `build` is told too. Each example is one call's tensors.

    A model that is no module has no weights to reach, and gets only inference mode.
    """
    chosen = _apply_best(job, model, examples, build) if isinstance(model, torch.nn.Module) else Selection()
    try:
        INFERENCE_MODE.enter_context(torch.inference_mode())
        model(*(one.clone() for one in examples[0]))
        chosen.steps.append("inference-mode")
    except RuntimeError:  # The model takes gradients inside.
        INFERENCE_MODE.close()
    build.notes += chosen.notes
    build.fallbacks += chosen.fallbacks
    build.options["optimisations"] = " ".join(chosen.steps)
    return chosen.steps
