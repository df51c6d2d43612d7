"""The `export` transform writes one forward pass of a Hugging Face model as ONNX, with symbolic batch and lengths."""

import contextlib
import inspect
import json
from pathlib import Path
from typing import Any

import torch

from lockstep_services.engine_api.adapter import TransformJob, refusing
from lockstep_services.engines.pytorch.native import Model, named_outputs
from lockstep_services.engines.pytorch.onnx_export import export_onnx
from lockstep_services.engines.pytorch.processors import ImageProcessor

_DEFAULT_SIDE = 224
# These name the lengths, in which every model of that kind is free.
_LENGTHS = {"input_values": "samples", "decoder_input_ids": "decoder_length"}


def _image_size(folder: Path, config: Any) -> tuple[int, ...]:
    with contextlib.suppress(OSError, ValueError):  # It has no processor, or none that transformers knows.
        return ImageProcessor(folder).square_size()
    size = getattr(config, "image_size", _DEFAULT_SIDE)
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _main_inputs(model: Any, job: TransformJob) -> dict[str, Any]:
    name, config = model.main_input_name, model.config
    if name == "pixel_values":
        size = _image_size(job.source.parent, config)
        return {name: torch.zeros(2, getattr(config, "num_channels", 3), *size)}
    if name == "input_values":
        return {name: torch.zeros(2, 16000)}
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return {name: torch.zeros(2, config.num_mel_bins, 2 * config.max_source_positions)}
    if name != "input_ids":
        raise ValueError(f"it takes {name}, and neither images, text, a waveform nor Whisper's spectrogram")
    example = {name: torch.ones(2, 16, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    if getattr(config, "type_vocab_size", 0) > 1 and "token_type_ids" in inspect.signature(model.forward).parameters:
        example["token_type_ids"] = torch.zeros(2, 16, dtype=torch.int64)
    return example


def _example(model: Any, job: TransformJob) -> dict[str, Any]:
    """Returns example inputs. Their batch is 2, because a size of 1 would be taken for a constant."""
    example = _main_inputs(model, job)
    if model.config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(model.forward).parameters:
        example["decoder_input_ids"] = torch.ones(2, 12, dtype=torch.int64)
    return example


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    torch.set_grad_enabled(False)
    job.progress("loading the checkpoint")
    with refusing("it does not load as an image, audio or text model"):
        model = Model(job.source, job.format, {})
        example = _example(model.inner, job)
    dims = {
        name: ["batch", _LENGTHS.get(name, "sequence_length")] if x.ndim == 2 else ["batch", *x.shape[1:]]
        for name, x in example.items()
    }
    model.keywords, tensors = [*example], tuple(example.values())
    job.progress("exporting to ONNX")
    with refusing("PyTorch cannot export it"):
        export_onnx(model, tensors, dims, [*named_outputs(model(*tensors))], job.folder / "model.onnx")
    (job.folder / "notes.json").write_text(json.dumps(model.inner.loading_notes), encoding="utf-8")
    return "onnx", sorted(job.folder.iterdir())
