"""Loads a causal language model and a prompt into a workload, for `generate`."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from lockstep._base.artifacts import ArtifactFile
from lockstep._base.errors import BackendFailure, UsageError
from lockstep._base.limits import check_tensor
from lockstep._base.text_files import read_config
from lockstep._config.specs import CaseSpec
from lockstep._data.texts import load_tokenizer
from lockstep._models.hub import checkpoint_in, checkpoint_on_hub, is_causal
from lockstep._models.processors import ServiceProcessors
from lockstep._models.sources import Source
from lockstep._models.transforms import exporter, transformed
from lockstep._onnx.graph import Graph
from lockstep._onnx.model import Model, ModelInput, load_model
from lockstep._onnx.normalising.cached import folded_file
from lockstep._onnx.shapes import Shapes
from lockstep._runner.scenarios.generation.export_check import check_export
from lockstep._runtime.pool import ServicePool
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Array, Tensors

_PROMPT_TOKENS, _NEW_TOKENS = 32, 32
_INPUTS = (ModelInput("input_ids", "int64", ("batch", "length")), ModelInput("tokens", "int64", ("batch", "steps")))
# A prompt of a given length is cut from this. Real words keep the logits as far apart as they are in use.
_PASSAGE = (
    "The ferry left the harbour at six, as it had on every morning for thirty years. Its captain knew the sandbanks by "
    "the colour of the water, and seldom looked at a chart. On board were two farmers, a teacher, the post, and a "
    "crate of hens. Halfway across, the wind turned and the fog came in from the sea, and hid the island. "
    "The teacher asked how long the crossing would take now, and the captain said that it depended on the tide. "
)


@dataclass(frozen=True, kw_only=True)
class GenerationWorkload(Workload):
    """Its one input set holds the prompts, and the tokens to go on with, where -1 leaves the choice to the model."""

    step_shapes: Mapping[str, Sequence[int]]
    # This turns tokens into text.
    decode: Callable[[list[int]], str]


def _check_causal(source: str, folder: Path) -> None:
    if not is_causal(config := read_config([folder], "config.json")):
        kind = ", ".join(map(str, config.get("architectures") or [])) or "of no stated architecture"
        raise UsageError(f"{source} is no causal language model (it is {kind}): time it with `lockstep run`")


def fetch_language_model(spec: CaseSpec, services: ServicePool) -> Source:
    """Finds the checkpoint, and exports nothing yet, since the prompt may not fit."""
    name = spec.model.source
    if name.startswith("hf:"):
        folder, checkpoint = checkpoint_on_hub(name[3:], lambda one: _check_causal(name, one), services.progress)
        return Source(folder, folders=[folder], commit=folder.name, checkpoint=checkpoint)
    if not (Path(name) / "config.json").is_file():
        raise UsageError(f"generate takes hf:OWNER/NAME, or a folder with config.json and safetensors, not {name}")
    _check_causal(name, Path(name))
    return Source(Path(name), folders=[Path(name)], checkpoint=checkpoint_in(Path(name)))


def _check_fits(config: Mapping[str, Any], batch: int, length: int, new_tokens: int) -> None:
    keys = ("max_position_embeddings", "n_positions", "max_seq_len")
    if (context := next(filter(None, map(config.get, keys)), None)) and length + new_tokens > context:
        total = f"a prompt of {length} tokens and {new_tokens} new ones"
        raise UsageError(f"{total} are beyond the model's context of {context}: shorten either")
    check_tensor("the prompt", (batch, length), 8)
    check_tensor("the logits of all steps", (batch, new_tokens, config.get("vocab_size") or 1), 4)
    width = config.get("hidden_size") or config.get("n_embd") or 1
    check_tensor("the prompt's hidden states", (batch, length, width), 4)


def _prompts(spec: CaseSpec, tokenizer: Any, config: Mapping[str, Any], new_tokens: int) -> Array:
    asked = spec.generation
    batch = spec.inputs.shape.batch_size or 1
    if asked.prompt is None:
        ids = tokenizer.encode(_PASSAGE, add_special_tokens=False).ids
        length = asked.prompt_tokens or _PROMPT_TOKENS
    else:
        ids = tokenizer.encode(asked.prompt).ids
        length = len(ids)
    if not ids:
        raise UsageError("--prompt has no tokens")
    _check_fits(config, batch, length, new_tokens)
    # Each row of the built-in prompt starts at another place.
    starts = 7 * np.arange(batch) + spec.inputs.seed % len(ids) if asked.prompt is None else np.zeros(batch, np.int64)
    prompts: Array = np.array(ids, np.int64)[(starts[:, None] + np.arange(length)) % len(ids)]
    if (size := config.get("vocab_size")) and prompts.max() >= size:
        raise UsageError(f"the tokenizer gives the token {prompts.max()}, but the model knows only {size}")
    return prompts


def _shapes_for(model: Model, batch: int, length: int, slots: int) -> dict[str, tuple[int, ...]]:
    count, heads, width = json.loads(model.settings.get("cache", "[0, 0, 0]"))
    shapes = {"input_ids": (batch, length), "position_ids": (batch, length), "cache_mask": (batch, slots)}
    return {**shapes, **{f"cache_{index}": (batch, heads, slots, width) for index in range(count)}}


def graph_shapes(model: Model, inputs: Tensors) -> dict[str, dict[str, tuple[int, ...]]]:
    batch, length = inputs["input_ids"].shape
    total = length + inputs["tokens"].shape[1]
    # The worker gives the prompt one masked slot, and the last step needs none for itself.
    return {"prompt": _shapes_for(model, batch, length, 1), "step": _shapes_for(model, batch, 1, total - 2)}


def _exported(spec: CaseSpec, source: Source, inputs: Tensors, services: ServicePool) -> Model:
    """Returns the export with its graphs for these sizes. Raises BackendFailure if it cannot be made, or is wrong."""
    assert source.checkpoint
    title = f"Exporting {spec.name} to ONNX"
    folder = transformed(exporter(), "export_decoder", source.checkpoint, {}, services, services.progress, title)
    settings = {"generate": "true", "cache": (folder / "cache.json").read_text(encoding="utf-8")}
    model = replace(load_model(folder / "model.onnx"), inputs=_INPUTS, outputs=("logits",), settings=settings)
    graphs = graph_shapes(model, inputs)
    forms = (ArtifactFile.of(folded_file(model, shapes), f"{name}.onnx") for name, shapes in graphs.items())
    model = replace(model, extra_files=tuple(forms))
    check_export(model, source, inputs, services)
    return model


def generation_workload(spec: CaseSpec, source: Source, services: ServicePool) -> GenerationWorkload:
    assert source.checkpoint
    new_tokens = spec.generation.new_tokens or _NEW_TOKENS
    config = read_config(source.folders, "config.json")
    # Sizes that are far too large are refused before any service starts.
    _check_fits(config, spec.inputs.shape.batch_size or 1, spec.generation.prompt_tokens or 1, new_tokens)
    tokenizer = load_tokenizer(spec.inputs.tokenizer, source.folders, ServiceProcessors(services))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    prompts = _prompts(spec, tokenizer, config, new_tokens)
    batch, length = prompts.shape
    inputs = {"input_ids": prompts, "tokens": np.full((batch, new_tokens), -1, np.int64)}
    try:
        model = _exported(spec, source, inputs, services)
    except BackendFailure as failure:
        if failure.status != "unsupported":
            raise
        # The exporting engine can still run the checkpoint itself.
        identity = ArtifactFile.digest_of(source.checkpoint.files)
        model = Model((), _INPUTS, ("logits",), Graph(onnx.ModelProto()), refusal=failure.message, identity=identity)
    sizes = {"batch": batch, "length": length, "steps": new_tokens}
    return GenerationWorkload(
        spec.updated(rewrites=False, compares_top1=False, records_noise=False),
        model,
        Shapes({name: array.shape for name, array in inputs.items()}, sizes, {}),
        [inputs],
        commit=source.commit,
        step_shapes=graph_shapes(model, inputs)["step"],
        decode=lambda ids: tokenizer.decode(ids, skip_special_tokens=False),
    )
