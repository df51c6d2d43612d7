"""Runs a Hugging Face language model token by token, with the cache that transformers itself makes."""

import inspect
from pathlib import Path
from typing import Any

import torch

from lockstep_services.engine_api import Array, Build, Job, Unsupported, refusing
from lockstep_services.engine_api.adapter import Decoder
from lockstep_services.engines.pytorch.native import load_checkpoint
from lockstep_services.engines.pytorch.selection import optimise

_TRIAL_STEPS = 4


class LanguageModel(torch.nn.Module):
    """Gives the logits of the last position, and the cache."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.inner = load_checkpoint(folder)
        parameters = inspect.signature(self.inner.forward).parameters
        # transformers has renamed this argument.
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._settings = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in parameters else {})

    def forward(self, input_ids: Any, cache: Any, **more: Any) -> tuple[Any, Any]:
        result = self.inner(input_ids=input_ids, **{self._cache_name: cache}, **self._settings, **more)
        if (cache := result.get(self._cache_name)) is None:
            raise Unsupported("the model keeps no key/value cache")
        return result.logits[:, -1], cache


class _ShortGeneration(torch.nn.Module):
    """Reads a prompt and a few more tokens, so that an optimisation is judged on both."""

    def __init__(self, model: LanguageModel, steps: int) -> None:
        super().__init__()
        self.model = model
        self._steps = steps

    def forward(self, prompt: Any) -> Any:
        logits, cache = self.model(prompt, None)
        for _ in range(self._steps):
            logits, cache = self.model(prompt[:, -1:], cache)
        return logits


class NativeDecoder(Decoder):
    def __init__(self, job: Job) -> None:
        if job.flag("compile") or job.flag("aot"):
            raise Unsupported("PyTorch's compilers are not applied to generation, whose cache grows with each token")
        self.build, self._device, self._cache = Build({"stock": job.flag("stock"), "compile": False}), job.device, None
        self.build.threads = torch.get_num_threads()
        with refusing("PyTorch cannot load the model"):
            self._model = LanguageModel(job.model.parent).to(job.device)
        if not job.flag("stock"):
            prompt = torch.tensor(job.inputs["input_ids"], device=job.device)
            steps = min(job.inputs["tokens"].shape[1] - 1, _TRIAL_STEPS)
            optimise(job, _ShortGeneration(self._model, steps), [[prompt]], self.build)

    def _next(self, ids: Array, cache: Any) -> Array:
        logits, self._cache = self._model(torch.from_numpy(ids).to(self._device), cache)
        found: Array = logits.cpu().numpy()
        return found

    def start(self, prompt: Array) -> Array:
        self._cache = None
        return self._next(prompt, None)

    def step(self, tokens: Array) -> Array:
        return self._next(tokens[:, None], self._cache)
