"""The `export_decoder` transform writes a language model as one ONNX graph, for both the prompt and a step.

The graph takes a cache with a fixed number of slots, and a mask that says which are filled. It gives the last logits,
and the keys and values of its own tokens alone. transformers' own static export returns the whole cache on every step.
"""

import json
from pathlib import Path
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from lockstep_services.engine_api.adapter import TransformJob, Unsupported, last_line, refusing
from lockstep_services.engines.pytorch.decoder import LanguageModel
from lockstep_services.engines.pytorch.onnx_export import export_onnx

# The sizes differ, or the exporter would take them for one.
_BATCH, _LENGTH, _FILLED, _SLOTS = 2, 3, 5, 9
_MOST_ERROR = 1e-3


class _SlotDecoder(torch.nn.Module):
    def __init__(self, model: LanguageModel, *, makes_own_mask: bool) -> None:
        super().__init__()
        self.model, self._makes_own_mask = model, makes_own_mask

    def _mask(self, ids: Any, filled: Any) -> Any:
        if self._makes_own_mask:
            return torch.cat([filled, torch.ones_like(ids, dtype=filled.dtype)], 1).long()
        places = torch.arange(ids.shape[1])
        causal = (places[None] <= places[:, None]).float()
        visible = torch.cat([filled[:, None].expand(-1, ids.shape[1], -1), causal.expand(ids.shape[0], -1, -1)], 2)
        return (1 - visible[:, None]) * torch.finfo(torch.float32).min

    def forward(self, ids: Any, positions: Any, filled: Any, *parts: Any) -> dict[str, Any]:
        cache, new = DynamicCache(), []
        for index in range(len(parts) // 2):
            cache.update(parts[2 * index], parts[2 * index + 1], index)
            cache.layers[index].keys, cache.layers[index].values = parts[2 * index : 2 * index + 2]
        append = cache.update

        def update(keys: Any, values: Any, *more: Any, **named: Any) -> Any:
            new.extend([keys, values])
            return append(keys, values, *more, **named)

        cache.update = update
        logits, _ = self.model(ids, cache, position_ids=positions, attention_mask=self._mask(ids, filled))
        return {"logits": logits, "new_cache": torch.stack(new)}


def _example(model: LanguageModel) -> tuple[tuple[Any, ...], Any]:
    """Returns inputs with a cache that is partly filled, and the logits that the model gives in its own way."""
    ids = torch.arange(_BATCH * (_FILLED + _LENGTH)).reshape(_BATCH, -1) + 3
    _, cache = model(ids[:, :_FILLED], None)
    parts = [part for layer in cache.layers for part in (layer.keys, layer.values)]
    if len({part.shape for part in parts}) > 1:
        raise Unsupported("the keys and values of its layers differ in shape")
    parts = [torch.nn.functional.pad(part, (0, 0, 0, _SLOTS - _FILLED)).contiguous() for part in parts]
    positions, filled = torch.arange(_FILLED, _FILLED + _LENGTH), (torch.arange(_SLOTS) < _FILLED).float()
    inputs = ids[:, _FILLED:].contiguous(), positions.repeat(_BATCH, 1), filled.repeat(_BATCH, 1), *parts
    return inputs, model(ids, None)[0]


def _faithful_decoder(model: LanguageModel, example: tuple[Any, ...], wanted: Any) -> _SlotDecoder:
    """Prefers the plain mask. A model that takes its positions from the mask, as BLOOM does, must make its own."""
    cause = "its logits change when the cache has empty slots"
    for makes_own_mask in (False, True):
        decoder = _SlotDecoder(model, makes_own_mask=makes_own_mask)
        try:
            if (decoder(*example)["logits"] - wanted).norm() <= _MOST_ERROR * wanted.std(-1).norm() * wanted.shape[
                1
            ] ** 0.5:
                return decoder
        except Exception as error:
            cause = last_line(error)
    raise Unsupported(f"it cannot run with a cache of fixed size: {cause}")


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    torch.set_grad_enabled(False)
    job.progress("loading the checkpoint")
    with refusing("it does not run as a language model with a key/value cache"):
        model = LanguageModel(job.source.parent)
        # The export of PyTorch's own attention has guards against NaN, which no engine fuses.
        model.inner.set_attn_implementation("eager")
        example, wanted = _example(model)
    decoder, parts = _faithful_decoder(model, example, wanted), example[3:]
    _, heads, _, width = parts[0].shape
    dims: dict[str, list[int | str]] = {name: ["batch", "length"] for name in ("input_ids", "position_ids")}
    dims |= {"cache_mask": ["batch", "slots"]}
    dims |= {f"cache_{index}": ["batch", heads, "slots", width] for index in range(len(parts))}
    job.progress("exporting to ONNX")
    with refusing("PyTorch cannot export it"):
        export_onnx(decoder, example, dims, ["logits", "new_cache"], job.folder / "model.onnx", has_data_file=True)
    (job.folder / "cache.json").write_text(json.dumps([len(parts), heads, width]), encoding="utf-8")
    return "onnx", sorted(job.folder.iterdir(), key=lambda path: path.name != "model.onnx")
