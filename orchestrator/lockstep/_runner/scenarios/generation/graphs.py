"""Gives the two graphs that a worker generates with, the prompt's and the step's, inputs for the layer check."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lockstep._base.errors import BackendFailure
from lockstep._onnx.model import Model, load_model
from lockstep._runner.scenarios.base import PlainRun
from lockstep._runner.scenarios.generation.workload import GenerationWorkload, graph_shapes
from lockstep_proto._tensors import Array, Tensors


def _inputs(shapes: Mapping[str, Sequence[int]], tokens: Array, position: int) -> dict[str, Array]:
    """Returns the inputs for tokens from this position on, with an empty cache."""
    inputs: dict[str, Array] = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    return inputs | {"input_ids": tokens, "position_ids": np.zeros_like(tokens) + position + np.arange(tokens.shape[1])}


def graphs_with_inputs(workload: GenerationWorkload, plain_run: PlainRun) -> list[tuple[Model, Tensors]]:
    """Returns the prompt, and the first step after it. Raises BackendFailure."""
    model, given = workload.model, workload.input_sets[0]
    graphs = {Path(file.name).stem: load_model(file.path, model.data_folder) for file in model.extra_files}
    shapes = graph_shapes(model, given)
    length = given["input_ids"].shape[1]
    prompt = _inputs(shapes["prompt"], given["input_ids"], 0)
    if not (outputs := plain_run(graphs["prompt"], prompt)):
        raise BackendFailure("error", "the prompt does not run with no optimisation")
    step = _inputs(shapes["step"], given["tokens"][:, :1], length)
    step["cache_mask"][:, :length] = 1
    for index, cached in enumerate(outputs["new_cache"]):
        step[f"cache_{index}"][:, :, :length] = cached
    return [(graphs["prompt"], prompt), (graphs["step"], step)]
