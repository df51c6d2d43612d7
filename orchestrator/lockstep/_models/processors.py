"""Runs a model's own processors in the service that has transformers."""

import hashlib
import json
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._base.cache import cached_file, fingerprint
from lockstep._base.text_files import read_text
from lockstep._models.transforms import exporter, transformed
from lockstep._runtime.pool import ServicePool
from lockstep._runtime.session import Session
from lockstep_proto._tensors import Array, Tensors

# A worker takes seconds to import transformers, so each pool keeps that of its latest processor.
_latest = weakref.WeakKeyDictionary[ServicePool, tuple[Artifact, Session]]()


def _as_plain_text(path: Path) -> ArtifactFile:
    """Returns the file in UTF-8 with no byte order mark, which transformers would take for part of the first token."""
    data = read_text(path, "the config").encode()
    entry = f"config-{fingerprint(path.name, hashlib.sha256(data).hexdigest())}"
    return ArtifactFile.of(cached_file(entry, path.name, lambda: data))


def _artifact(files: Sequence[Path], settings: Mapping[str, str]) -> Artifact:
    return Artifact("huggingface", [*map(_as_plain_text, files)], settings)


class _Processor:
    def __init__(self, services: ServicePool, configs: Artifact, example: Array) -> None:
        self._services = services
        self._configs = configs
        self._example = example
        self.settings: Mapping[str, Any] = json.loads(self._session().prepared.options["settings"])

    def _session(self) -> Session:
        services = self._services
        backend = replace(exporter(), label="processor")
        client = services.helper(backend)
        if (known := _latest.get(services)) and known[1].client is client:
            if known[0] == self._configs:
                return known[1]
            _latest.pop(services)[1].close()
        with services.progress.step("Loading the model's own processor"):
            session = Session(client, backend, self._configs, {"sample": self._example}, device="cpu", skip_cache=True)
        _latest[services] = self._configs, session
        return session

    def __call__(self, sample: Array) -> Tensors:
        return self._session().infer({"sample": sample})


class ServiceProcessors:
    """Implements `_data.processors.Processors`."""

    def __init__(self, services: ServicePool) -> None:
        self._services = services

    def open(self, kind: str, files: Sequence[Path], example: Array) -> _Processor:
        return _Processor(self._services, _artifact(files, {"processor": kind}), example)

    def tokenizer(self, files: Sequence[Path], *, names_class: bool) -> Path:
        services = self._services
        options = {"names_class": json.dumps(names_class)}
        title = "Loading the model's own tokenizer"
        folder = transformed(exporter(), "tokenizer", _artifact(files, {}), options, services, services.progress, title)
        return folder / "tokenizer.json"
