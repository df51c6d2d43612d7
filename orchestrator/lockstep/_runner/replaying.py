"""Runs a model with the indices that one backend has picked, to see whether only ties explain its outputs.

Engines order tied scores in their own ways, and what is gathered by those indices then differs too.
"""

import contextlib
from collections.abc import Mapping

from lockstep._base.cache import scratch_folder
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._check.ties import Replay, only_ties_differ, rankings_before
from lockstep._onnx.model import Model, load_model
from lockstep._onnx.picking import with_extra_outputs
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.noise_meter import NoiseMeter
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors


def _run_exposing(
    model: Model, inputs: Tensors, tensors: list[str], picks: Tensors, meter: NoiseMeter
) -> Tensors | None:
    """Runs the model on the plain engine, with `picks` in place of its own indices and `tensors` as further outputs."""
    from lockstep._onnx import editing

    with contextlib.suppress(BackendFailure, UsageError), scratch_folder() as folder:
        exposed = with_extra_outputs(model, [name for name in tensors if name not in inputs], folder).files[0].path
        edited = editing.open_model(load_model(exposed, model.data_folder), with_data=False)
        for name, indices in picks.items():
            editing.override(edited, name, indices)
        editing.save_without_data(edited, folder / "replay.onnx")
        given = {**inputs, **{f"{name}/given": indices for name, indices in picks.items()}}
        return meter.plain_run(load_model(folder / "replay.onnx", model.data_folder), given)
    return None


def replay(
    workload: Workload, runs: Mapping[str, BackendRun], meter: NoiseMeter, label: str, input_set: int, tolerance: float
) -> Replay | None:
    """Returns None unless each of the backend's picks is the plain engine's, or ties with it within `tolerance`."""
    model = workload.model_for(label, input_set)
    inputs = workload.input_sets[input_set]
    rankings = rankings_before(model, model.outputs)
    if label not in runs:  # Expected outputs do not say what was picked, so they stand for the plain engine's choice.
        found = _run_exposing(model, inputs, [*rankings], {}, meter)
        return Replay({name: found[name] for name in rankings}, found) if found else None
    picks = runs[label].opener.probe([*rankings], inputs) if runs[label].is_running else {}
    if picks.keys() != rankings.keys():
        return None
    if not (found := _run_exposing(model, inputs, [one.values for one in rankings.values()], picks, meter)):
        return None
    for name, ranking in rankings.items():
        own = found[f"{name}/own"]
        values = {**inputs, **found}[ranking.values]
        if own.shape != picks[name].shape or not only_ties_differ(picks[name], own, values, ranking.axis, tolerance):
            return None
    return Replay(picks, found)
