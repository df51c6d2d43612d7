"""These modules translate ONNX operators into PyTorch calls. Importing one registers its operators."""

from lockstep_services.engines.pytorch.operators import (
    control,
    elementwise,
    fourier,
    indexing,
    layers,
    quantized,
    recurrent,
    reductions,
    resize,
    sampling,
    shapes,
    windows,
)

__all__ = [
    "control", "elementwise", "fourier", "indexing", "layers", "quantized", "recurrent", "reductions", "resize",
    "sampling", "shapes", "windows",
]  # fmt: skip
