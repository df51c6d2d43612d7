"""How a dumped graph's inputs and outputs map to the model's."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import Unsupported
from lockstep_services.engines.megengine.dtypes import UnsupportedNode, narrow

GRAPH_FILE = "model.mge"
_SIGNATURE_FILE = "signature.json"


@dataclass(frozen=True)
class Signature:
    """The graph's inputs are `input0`, `input1`, ... Its outputs are these outputs, then the guards."""

    inputs: list[str]
    # Name, dtype and shape as ONNX has them: the graph has no int64 and no scalars.
    outputs: list[tuple[str, str, list[int]]]
    # The node that each guard watches for integer overflow.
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
