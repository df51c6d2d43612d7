"""These modules translate ONNX operators into `megengine.functional`. Importing one registers its operators."""

from lockstep_services.engines.megengine.operators import elementwise, layers, quantized, reductions, shapes, windows

__all__ = ["elementwise", "layers", "quantized", "reductions", "shapes", "windows"]
