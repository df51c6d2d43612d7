"""Maps a dumped graph's inputs and outputs to the model's."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import Unsupported, UnsupportedNode
from lockstep_services.engines.megengine.dtypes import narrow

GRAPH_FILE = "model.mge"
_SIGNATURE_FILE = "signature.json"


@dataclass(frozen=True)
class Signature:
    """Names a graph's tensors. Its inputs are `input0`, `input1` and so on, and its guards follow its outputs."""

    inputs: list[str]
    # Each output has its name, dtype and shape as in ONNX, because the graph has no int64 and no scalars.
    outputs: list[tuple[str, str, list[int]]]
    # This names the node that each guard checks for integer overflow.
    guards: list[str]

    @staticmethod
    def read(folder: Path) -> "Signature":
        return Signature(**json.loads((folder / _SIGNATURE_FILE).read_text()))

    def write(self, folder: Path) -> None:
        (folder / _SIGNATURE_FILE).write_text(json.dumps(asdict(self)))


def narrow_input(name: str, array: Array) -> Array:
    try:
        return np.atleast_1d(narrow(array))
    except UnsupportedNode as error:
        raise Unsupported(f"input {name!r}: {error}") from None
