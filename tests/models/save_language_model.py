"""Saves a tiny language model with random weights, and the tokens that transformers generates with it."""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

SIZES = {
    "vocab_size": 97,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.4,
}
MORE = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 64}

folder, kind = Path(sys.argv[1]), sys.argv[2]
torch.manual_seed(0)
ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
own = {"attention_types": [[["global", "local"], 1]], "window_size": 16} if kind == "gpt_neo" else {}
config = transformers.AutoConfig.for_model(kind, **SIZES, **MORE, **ids, **own)
model = transformers.AutoModelForCausalLM.from_config(config)
model.eval().save_pretrained(folder)
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(97)}, "w0"))
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer.save(str(folder / "tokenizer.json"))
tokens = model.generate(torch.tensor([[5, 11, 2, 40]]), max_new_tokens=12, do_sample=False)
(folder / "tokens.json").write_text(json.dumps(tokens[0, 4:].tolist()))
