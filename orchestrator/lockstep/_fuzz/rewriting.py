"""Gives a generated graph the form that an engine gets once it has refused the original."""

import logging

import onnx
import onnx_ir

from lockstep._fuzz.sample import Sample
from lockstep._onnx.normalising.cached import has_rewrite
from lockstep._onnx.normalising.passes import normalise

# It would say on the terminal what it leaves unfolded.
logging.getLogger("onnxscript").setLevel(logging.ERROR)


def rewritten(sample: Sample) -> onnx.ModelProto:
    """Applies every rewrite that there is for the graph's operators."""
    model = onnx_ir.from_proto(sample.model())
    shapes = {name: array.shape for name, array in sample.inputs.items()}
    normalise(model, shapes, {}, set(filter(has_rewrite, sample.operators)))
    proto: onnx.ModelProto = onnx_ir.to_proto(model)
    onnx.checker.check_model(proto)
    return proto
