import numpy as np
import onnx

from lockstep._fuzz.evaluation import evaluated
from lockstep._fuzz.sample import Sample


def sample_of(body, outputs="y", constants=None, opset=18, **inputs):
    """Makes a sample of nodes in ONNX's text syntax. Floats that are no arrays become float32."""

    def array(value):
        found = np.asarray(value)
        return found.astype(np.float32) if found.dtype == np.float64 and found is not value else found

    model = onnx.parser.parse_model(f'<opset_import: ["" : {opset}]> g () => ({outputs}) {{ {body} }}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array(x), name) for name, x in (constants or {}).items()
    )
    return evaluated(Sample.of(model, {name: array(value) for name, value in inputs.items()}))
