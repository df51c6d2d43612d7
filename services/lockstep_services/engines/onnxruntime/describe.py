"""Implements the `describe` transform for a model in ONNX Runtime's own format."""

import json
from pathlib import Path
from typing import Any

from lockstep_services.engine_api.adapter import TransformJob, refusing
from lockstep_services.engine_api.signature import Input, write_signature
from lockstep_services.engines.onnxruntime.standalone import open_session

_DTYPES = {"float": "float32", "double": "float64"}


def _input(declared: Any) -> Input:
    kind = declared.type.removeprefix("tensor(").removesuffix(")")
    dims = [size if isinstance(size, int) else size or "" for size in declared.shape]
    return Input(declared.name, _DTYPES.get(kind, kind), dims)


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    library = job.options.get("custom-op-lib")
    settings = {"threads": 1, "optimize": True, "dims": {}, "device": "cpu"}
    with refusing("this ONNX Runtime cannot load it"):
        session = open_session(job.source, settings, job.source.with_name(library) if library else None)
    inputs, outputs = [*map(_input, session.get_inputs())], [one.name for one in session.get_outputs()]
    names = {"inputs": json.dumps([one.name for one in inputs]), "outputs": json.dumps(outputs)}
    return write_signature(job, inputs, outputs, [], names)
