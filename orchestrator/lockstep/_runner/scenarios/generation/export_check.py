"""Checks a language model's export against transformers, at the lengths that a run asks for.

Every engine runs the same export, so no cross-check between them could see its faults. Some show only beyond a certain
length, such as a window of attention, or positions that are scaled.
"""

import json
from dataclasses import replace

import numpy as np

from lockstep._base.artifacts import Artifact
from lockstep._base.cache import cached_file, fingerprint
from lockstep._base.errors import BackendFailure
from lockstep._base.text_files import read_config
from lockstep._engines.backends import Backend, parse_backend
from lockstep._engines.discovery import plain_engine
from lockstep._models.sources import Source
from lockstep._models.transforms import exporter
from lockstep._onnx.model import Model
from lockstep._runtime.pool import ServicePool
from lockstep._runtime.session import Session
from lockstep_proto._tensors import Array, Tensors

_MOST_ERROR = 1e-3
# Every vocabulary has this many tokens, if a config does not give its size.
_FEWEST_TOKENS = 64


def _logits(backend: Backend, model: Artifact, inputs: Tensors, services: ServicePool) -> Array:
    client = services.helper(backend)
    services.dismiss(backend)
    try:
        with Session(client, backend, model, inputs, device="cpu", skip_cache=True) as session:
            return session.infer()["logits"]
    finally:
        client.release(blobs=True)


def _error(logits: Array, wanted: Array) -> float:
    """Returns the error of one step, against the spread of its logits. An offset changes no token's probability."""
    return float(np.max(np.std(logits - wanted, axis=-1) / np.std(wanted, axis=-1)))


def _fault(export: Model, source: Source, like: Tensors, services: ServicePool) -> str:
    assert source.checkpoint
    size = read_config(source.folders, "config.json").get("vocab_size") or _FEWEST_TOKENS
    # Random tokens make each step depend on all before it, which the user's prompt might not.
    random = np.random.default_rng(0)
    inputs = {name: random.integers(0, size, array.shape) for name, array in like.items()}
    original = replace(source.checkpoint, settings={"generate": "true"})
    plain = replace(parse_backend(f"trial={plain_engine().name}"), options=plain_engine().plain_options or {})
    with services.progress.step("Checking the export against transformers"):
        wanted = _logits(replace(exporter(), options={"stock": "true"}), original, inputs, services)
        found = _logits(plain, export.onnx, inputs, services)
    for step in range(wanted.shape[1]):
        if not (error := _error(found[:, step], wanted[:, step])) <= _MOST_ERROR:
            length = inputs["input_ids"].shape[1] + step
            return f"after {length} tokens, its logits are off by {error:.2g} of their spread"
    return ""


def check_export(export: Model, source: Source, inputs: Tensors, services: ServicePool) -> None:
    """Raises BackendFailure if the export computes another model on inputs of these shapes."""
    key = fingerprint([file.sha256 for file in export.onnx.files], [array.shape for array in inputs.values()])
    path = cached_file(
        f"checked-{key}", "fault.json", lambda: json.dumps(_fault(export, source, inputs, services)).encode()
    )
    if fault := json.loads(path.read_bytes()):
        cause = "a cache of fixed size cannot follow a window of attention, for example"
        raise BackendFailure("unsupported", f"Lockstep's export differs from transformers: {fault} ({cause})")
