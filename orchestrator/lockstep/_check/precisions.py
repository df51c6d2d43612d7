"""Says in which precision a model or a backend computes."""

from collections.abc import Mapping

from lockstep._onnx.model import Model
from lockstep._onnx.precision import precision_of, weights_precision_of

# These go from the finest to the coarsest.
ORDER = ("float32", "TF32", "float16", "bfloat16", "quantized")
_OPTION_VALUES = {"bf16": "bfloat16", "f16": "float16"}


def own_precision(options: Mapping[str, str]) -> str:
    """Names the arithmetic that a backend's options choose, if it is coarser than float32."""
    if options.get("quantize"):
        return "quantized"
    return _OPTION_VALUES.get(options.get("precision", ""), "TF32" if options.get("tf32") == "true" else "")


def coarsest(*precisions: str) -> str:
    return max((one for one in ("float32", *precisions) if one in ORDER), key=ORDER.index)


def file_precision(model: Model, output: str) -> tuple[str, str]:
    """Names the coarsest arithmetic that leads to an output, and the coarsest form of the weights on the way."""
    # An engine that has looked into a file of its own format says how the weights are stored.
    described = model.native.settings.get("weights-precision") if model.native else None
    return coarsest(precision_of(model.graph, output)), coarsest(described or weights_precision_of(model.graph, output))


def are_alike(model: Model, other: Model) -> bool:
    """Says whether two files are of one precision, so that only rounding may lie between their results."""
    return all(
        file_precision(model, name) == file_precision(other, name) for name in {*model.outputs} & {*other.outputs}
    )


def arithmetic_of(model: Model) -> str:
    return coarsest(*(file_precision(model, name)[0] for name in model.outputs))


def coarseness(model: Model) -> tuple[int, int]:
    """Orders files by their arithmetic, and then by their weights."""
    weights = coarsest(*(file_precision(model, name)[1] for name in model.outputs))
    return ORDER.index(arithmetic_of(model)), ORDER.index(weights)
