"""Writes the small models and the data that the manual's examples use: `python examples/make_samples.py FOLDER`.

The weights and the images are random. The labels are the classifier's own predictions, so its accuracy is 100%.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator
from PIL import Image

CLASSIFIER = """
<ir_version: 10, opset_import: ["" : 18]>
classifier (float[batch, 3, 32, 32] image) => (float[batch, 10] logits) {
    [conv1] c1 = Conv <pads = [1, 1, 1, 1]> (image, w1)
    [relu1] r1 = Relu (c1)
    [conv2] c2 = Conv <pads = [1, 1, 1, 1]> (r1, w2)
    [relu2] r2 = Relu (c2)
    [pool] pooled = GlobalAveragePool (r2)
    [flatten] features = Flatten (pooled)
    [dense] logits = MatMul (features, w3)
}
"""

# 7 × 1.5 is no whole number, and ONNX Runtime and TVM then interpolate at different positions.
UPSAMPLER = """
<ir_version: 10, opset_import: ["" : 18]>
upsampler (float[1, 3, 7, 7] image) => (float[1, 3, 10, 10] enlarged) <float[4] scales = {1, 1, 1.5, 1.5}> {
    [conv1] c1 = Conv <pads = [1, 1, 1, 1]> (image, w1)
    [relu] r1 = Relu (c1)
    [upsample] large = Resize <mode = "linear"> (r1, , scales)
    [conv2] enlarged = Conv <pads = [1, 1, 1, 1]> (large, w2)
}
"""

random = np.random.default_rng(0)


def with_random_weights(text: str, **shapes: tuple[int, ...]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(text)
    for name, shape in shapes.items():
        weights = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights.astype(np.float32), name))
    return model


def random_images(count: int) -> NDArray[np.float32]:
    """Returns noisy images that each have a colour of their own, so that they fall into different classes."""
    return (random.normal(0, 1, (count, 3, 1, 1)) + random.normal(0, 0.3, (count, 3, 32, 32))).astype(np.float32)


def main(folder: Path) -> None:
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    classifier = with_random_weights(CLASSIFIER, w1=(32, 3, 3, 3), w2=(64, 32, 3, 3), w3=(64, 10))
    onnx.save(classifier, folder / "classifier.onnx")
    onnx.save(with_random_weights(UPSAMPLER, w1=(8, 3, 3, 3), w2=(3, 8, 3, 3)), folder / "upsampler.onnx")

    images = random_images(100)
    [logits] = ReferenceEvaluator(classifier).run(None, {"image": images})
    np.savez(folder / "test.npz", image=images, labels=np.argmax(logits, axis=1))
    np.savez(folder / "calibration.npz", image=random_images(64))
    np.savez(folder / "image.npz", image=random_images(1))
    for index in range(4):
        Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)).save(folder / "photos" / f"{index}.png")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
