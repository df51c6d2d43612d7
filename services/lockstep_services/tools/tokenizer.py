"""The `tokenizer` transform loads a model's tokenizer with transformers, and saves it with all of its settings applied.

What it saves is the pipeline that transformers itself runs, so the client needs only the `tokenizers` library.
"""

from pathlib import Path
from typing import Any

import tokenizers
import transformers

from lockstep_services.engine_api.adapter import TransformJob, Unsupported, refusing
from lockstep_services.engines.pytorch.processors import LOCAL

# This has accents, capitals, Chinese, digits and odd spaces, which tokenizers treat in their own ways.
_SAMPLE = "Émile's CAFÉ  opened in 1987 — 東京 too.\nWhy not?"
_SAMPLE_TOKENS = 12


def _loaded(job: TransformJob) -> Any:
    folder = job.source.parent
    if job.options["names_class"] == "true":
        return transformers.AutoTokenizer.from_pretrained(folder, **LOCAL)
    kind = transformers.PreTrainedTokenizerFast if (folder / "tokenizer.json").exists() else transformers.BertTokenizer
    return kind.from_pretrained(folder, local_files_only=True)


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    with refusing("transformers cannot load it"):
        tokenizer = _loaded(job)
        wanted = tokenizer(_SAMPLE, truncation=True, max_length=_SAMPLE_TOKENS)["input_ids"]
    unsupported = Unsupported(f"{type(tokenizer).__name__} needs Python code for each text: pass its tokens as tensors")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise unsupported
    pipeline = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    pipeline.no_padding()
    pipeline.enable_truncation(_SAMPLE_TOKENS, direction=tokenizer.truncation_side)
    if pipeline.encode(_SAMPLE).ids != wanted:
        raise unsupported
    pad = tokenizer.pad_token_id or 0
    pipeline.enable_padding(direction=tokenizer.padding_side, pad_id=pad, pad_type_id=tokenizer.pad_token_type_id)
    pipeline.save(str(path := job.folder / "tokenizer.json"))
    return "tokenizer", [path]
