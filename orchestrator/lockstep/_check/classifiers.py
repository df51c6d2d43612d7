"""Tells classifiers from other models, since the place of the largest value says nothing of an embedding."""

import math
import re

from lockstep._config.specs import CheckSpec
from lockstep._onnx.model import Model

_OF_CLASSES = re.compile(r"logit|prob|softmax|score|class|label", re.IGNORECASE)
_OF_OTHER_THINGS = re.compile(r"embed|feat|hidden|pool|box|mask|heat|regress", re.IGNORECASE)
_KEEP_THE_ORDER = ("Cast", "DequantizeLinear", "Flatten", "Identity", "QuantizeLinear", "Reshape", "Squeeze")
_PICK_A_CLASS = ("Softmax", "LogSoftmax", "Hardmax", "ArgMax")
# These are the numbers of classes in MNIST, CIFAR and ImageNet.
_USUAL_CLASS_COUNTS = (10, 100, 1000, 1001, 21841, 21843)


def _last_operator(model: Model) -> str:
    node = model.graph.makers.get(model.scores)
    for _ in model.graph.makers:
        if node is None or node.op_type not in _KEEP_THE_ORDER:
            break
        node = model.graph.makers.get(node.input[0])
    return node.op_type if node else ""


def has_top1(model: Model, check: CheckSpec, *, has_labels: bool) -> bool:
    """Says whether two backends' top-1 on this model is worth comparing."""
    name = model.scores
    if name in model.graph.random_tensors:
        return False
    if check.classes or (has_labels and not check.metric):
        return True
    # A detector has a score for each box, and not for each class.
    if any("box" in output.lower() for output in model.all_outputs or model.outputs):
        return False
    if _last_operator(model) in _PICK_A_CLASS:
        return True
    if _OF_OTHER_THINGS.search(name):
        return False
    sizes = [size if isinstance(size, int) else 0 for size in model.graph.dimensions(name)[1:]]
    takes_images = any(len(spec.dims or ()) == 4 for spec in model.inputs)
    return bool(_OF_CLASSES.search(name)) or (takes_images and math.prod(sizes) in _USUAL_CLASS_COUNTS)
