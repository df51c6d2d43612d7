"""The `export` transform writes a Hugging Face image or text model as ONNX, with symbolic batch and sequence sizes."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from lockstep_services.engine_api.adapter import TransformJob, refusing
from lockstep_services.engines.pytorch.native import named_outputs
from lockstep_services.engines.pytorch.onnx_export import export_onnx

_DEFAULT_SIDE = 224


class _ByPosition(torch.nn.Module):
    """Passes tensors to a model under their names, and keeps only the outputs that are tensors."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: Any) -> Any:
        results = self.model(**dict(zip(self.names, tensors, strict=True)))
        return {name: value for name, value in results.items() if isinstance(value, torch.Tensor)}


def _image_size(folder: Path, config: Any) -> tuple[int, int]:
    preprocessor = folder / "preprocessor_config.json"
    settings = json.loads(preprocessor.read_text(encoding="utf-8")) if preprocessor.exists() else {}
    crop = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    size = crop or settings.get("size") or getattr(config, "image_size", _DEFAULT_SIDE)
    if isinstance(size, dict):
        side = size.get("shortest_edge", _DEFAULT_SIDE)
        return size.get("height") or side, size.get("width") or side
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _load(folder: Path) -> Any:
    local = {"trust_remote_code": False, "local_files_only": True}
    config = transformers.AutoConfig.from_pretrained(folder, **local)
    if config.is_encoder_decoder:
        raise ValueError("an encoder with a decoder is two models: export each to ONNX")
    config.use_cache = False
    kind = getattr(transformers, next(iter(config.architectures or []), ""), transformers.AutoModel)
    model, loading = kind.from_pretrained(
        folder, config=config, use_safetensors=True, output_loading_info=True, **local
    )
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(f"the checkpoint has no weights for {', '.join(missing[:3])}")
    return model.float().eval()


def _example(model: Any, job: TransformJob) -> dict[str, Any]:
    """Returns example inputs. Their batch is 2, because a size of 1 would be taken for a constant."""
    if model.main_input_name == "pixel_values":
        size = json.loads(job.options.get("image_size", "null")) or _image_size(job.source.parent, model.config)
        return {"pixel_values": torch.zeros(2, getattr(model.config, "num_channels", 3), *size)}
    if model.main_input_name != "input_ids":
        raise ValueError(f"it takes {model.main_input_name}, and neither images nor text")
    example = {name: torch.ones(2, 16, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    if (
        getattr(model.config, "type_vocab_size", 0) > 1
        and "token_type_ids" in inspect.signature(model.forward).parameters
    ):
        example["token_type_ids"] = torch.zeros(2, 16, dtype=torch.int64)
    return example


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    torch.set_grad_enabled(False)
    job.progress("loading the checkpoint")
    with refusing("it does not load as an image or text model"):
        loaded = _load(job.source.parent)
        example = _example(loaded, job)
    dims = {
        name: ["batch", "sequence_length"] if x.ndim == 2 else ["batch", *x.shape[1:]] for name, x in example.items()
    }
    model, tensors = _ByPosition(loaded, [*example]), tuple(example.values())
    job.progress("exporting to ONNX")
    with refusing("PyTorch cannot export it"):
        export_onnx(model, tensors, dims, [*named_outputs(model(*tensors))], job.folder / "model.onnx")
    return "onnx", sorted(job.folder.iterdir())
