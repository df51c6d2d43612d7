"""Sets the limits beyond which Lockstep refuses an input. docs/reference/limits.md gives the reasons."""

import math
from collections.abc import Sequence
from pathlib import Path

from lockstep._base.errors import UsageError
from lockstep._base.text import shape_text

TENSOR_BYTES = 8 << 30
# This is the limit of NumPy 1.26, which the oldest engines have.
TENSOR_RANK = 32
# This is Protobuf's limit.
ONNX_FILE_BYTES = (2 << 30) - 1
MODEL_BYTES = 256 << 30
# This limits nested If, Loop and Scan nodes. Protobuf reads messages 100 deep, and each of these takes three.
GRAPH_DEPTH = 30
UNPACKED_BYTES = 32 << 30
# This limits the nodes that a model's local functions expand to. Engines inline them, and so does Lockstep.
INLINED_NODES = 1_000_000
SUITE_CASES = 10_000


def check_tensor(what: str, shape: Sequence[int], itemsize: int) -> None:
    if len(shape) > TENSOR_RANK:
        raise UsageError(f"{what} has {len(shape)} axes, over the limit of {TENSOR_RANK}")
    if math.prod(shape) * itemsize > TENSOR_BYTES:
        raise UsageError(f"{what} of {shape_text([*shape])} is over the limit of {TENSOR_BYTES >> 30} GiB a tensor")


def too_deep(path: Path) -> UsageError:
    return UsageError(f"{path} nests its graphs deeper than the limit of {GRAPH_DEPTH}")
