"""Says which normalised form of a model is wanted, and makes it once."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import onnx

from lockstep._base.cache import build_once, cache_root, fingerprint
from lockstep._base.errors import BackendFailure
from lockstep._base.isolated import call_isolated
from lockstep._onnx.graph import names_read, nested
from lockstep._onnx.model import Model, load_model
from lockstep_proto._blobs import file_sha256
from lockstep_proto._tensors import Tensors

# Lockstep has a rewrite of its own for each of these. Others have one if ONNX defines them by a function.
OWN_REWRITES = frozenset(
    ["DFT", "Einsum", "GRU", "LSTM", "MatMulInteger", "OneHot", "RNN", "Resize", "ScatterND", "STFT"]
)
_TIMEOUT_S = 900


def has_rewrite(op_type: str) -> bool:
    schema: Any = onnx.defs.get_schema(op_type) if onnx.defs.has(op_type) else None
    return op_type in OWN_REWRITES or bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _switches(model: Model, inputs: Tensors) -> set[str]:
    """Names the inputs that are single integers and alone decide a branch, such as a sampling rate."""
    nodes = list(nested(model.graph.proto.node))
    makers, found = {name: node for node in nodes for name in node.output}, set[str]()
    for branch in (node for node in nodes if node.op_type == "If"):
        pending, seen = [branch.input[0]], set[str]()
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                if name in makers and makers[name].op_type not in ("Shape", "Size"):
                    pending += names_read(makers[name])
        if all(inputs[name].size == 1 and inputs[name].dtype.kind in "biu" for name in seen & inputs.keys()):
            found |= seen & inputs.keys()
    return found


def _made_once(function: str, model: Model, request: Mapping[str, Any]) -> Path:
    """Returns the folder in the cache that a function of `files` has filled."""
    code = [*map(file_sha256, sorted(Path(__file__).parent.glob("*.py")))]
    libraries = [*map(metadata.version, ("onnx", "onnx-ir", "onnxscript"))]
    key = fingerprint(function, [file.sha256 for file in model.files], request, code, libraries)

    def build(folder: Path) -> None:
        paths = {"path": model.files[0].path, "data_folder": model.data_folder, "folder": folder}
        call_isolated(f"{__package__}.files:{function}", {**request, **paths}, _TIMEOUT_S)

    return build_once(cache_root() / "models" / f"normalised-{key}", build)


def folded_file(model: Model, shapes: Mapping[str, Sequence[int]]) -> Path:
    """Returns the model's graph with fixed sizes, which refers to the same external data. Raises BackendFailure."""
    return _made_once("fold_file", model, {"shapes": shapes}) / "model.onnx"


@dataclass(frozen=True)
class Normalised:
    model: Model
    # These are phrases. If there are none, `model` is the original.
    changes: list[str]


@dataclass(frozen=True)
class Rewrite:
    """Describes a model's normalised form, in which these operator types are also written with simpler ones."""

    original: Model
    op_types: frozenset[str] = frozenset()

    def fixed(self, inputs: Tensors) -> dict[str, Any]:
        """Returns what the form takes from the inputs. It holds for all inputs that give the same."""
        values = {name: inputs[name].tolist() for name in sorted(_switches(self.original, inputs))}
        return {"shapes": {name: array.shape for name, array in inputs.items()}, "values": values}

    def made_for(self, inputs: Tensors) -> Normalised:
        """Raises BackendFailure if the model cannot be normalised."""
        request = {**self.fixed(inputs), "op_types": sorted(self.op_types)}
        try:
            folder = _made_once("normalise_file", self.original, request)
        except BackendFailure as failure:
            raise failure.during("normalising it failed") from None
        changes = json.loads((folder / "changes.json").read_bytes())
        if not changes:
            return Normalised(self.original, changes)
        return Normalised(replace(load_model(folder / "model.onnx"), input_dtypes=self.original.input_dtypes), changes)
