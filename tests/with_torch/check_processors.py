"""Our preprocessing against transformers' own processors, each read from the same config file."""

import json

import numpy as np
import pytest
import soundfile
import transformers
from PIL import Image

from lockstep._config.specs import CaseSpec
from lockstep._data.image_configs import PROCESSORS
from lockstep._models.sources import Source
from lockstep._workload.loading import load_workload
from support import Graph

OLD_MOBILEVIT = {"feature_extractor_type": "MobileViTFeatureExtractor", "size": 72, "crop_size": 64}
CONFIGS = [
    *({"image_processor_type": f"{kind}ImageProcessor"} for kind in PROCESSORS if kind != "MobileViT"),
    *(
        {"image_processor_type": f"{kind}ImageProcessor", "size": 64, "crop_size": 48}
        for kind in PROCESSORS
        if kind != "RTDetr"
    ),
    OLD_MOBILEVIT | {"do_flip_channels": True},
    OLD_MOBILEVIT | {"do_flip_channel_order": False},
    *(
        {"image_processor_type": f"{kind}ImageProcessor", "size": 64, "crop_size": 48, "do_center_crop": False}
        for kind in ("Beit", "CLIP", "DeiT", "MobileNetV2", "MobileViT", "PoolFormer", "Levit")
    ),
    {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 64, "longest_edge": 77}},
    {"image_processor_type": "ViTImageProcessor", "size": [32, 48], "do_rescale": False, "do_normalize": False},
    {"image_processor_type": "EfficientNetImageProcessor", "rescale_offset": True, "rescale_factor": 2 / 255},
]


def ours(folder, shape, file="photo.png"):
    graph = Graph()
    graph.output(graph.input("x", *shape), name="y")
    spec = CaseSpec.of(str(graph.save(folder / "m.onnx")), sources=(folder / file,))
    return load_workload(spec, Source(folder / "m.onnx", folders=[folder])).input_sets[0]["x"]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: " ".join(map(str, config.values())))
@pytest.mark.parametrize(("height", "width", "is_nested"), [(97, 150, False), (131, 90, True)])
def test_the_tensors_are_the_librarys(tmp_path, config, height, width, is_nested):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    image.save(tmp_path / "photo.png")
    # Where both files are there, the nested config wins.
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 7} if is_nested else config))
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": config} if is_nested else {}))
    name = config.get("image_processor_type", "MobileViTImageProcessor")
    theirs = getattr(transformers, f"{name}Pil").from_pretrained(tmp_path)(image, return_tensors="np")["pixel_values"]
    for shape in (("n", 3, "h", "w"), theirs.shape):
        np.testing.assert_allclose(ours(tmp_path, shape), theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("extractor", "shape"),
    [
        (transformers.WhisperFeatureExtractor(), ("n", 80, 3000)),
        (transformers.WhisperFeatureExtractor(feature_size=128), ("n", "bands", "frames")),
        (transformers.Wav2Vec2FeatureExtractor(), ("n", "samples")),
        (transformers.Wav2Vec2FeatureExtractor(do_normalize=False, sampling_rate=8000), ("n", "samples")),
    ],
    ids=["whisper", "whisper with 128 bands", "wav2vec2", "wav2vec2 at 8 kHz"],
)
def test_the_features_of_a_recording_are_the_librarys(tmp_path, extractor, shape):
    sound = np.float32(np.random.default_rng(0).normal(0, 0.1, 20000) * np.sin(np.arange(20000) / 900))
    soundfile.write(tmp_path / "sound.wav", sound, extractor.sampling_rate, "FLOAT")
    extractor.save_pretrained(tmp_path)
    theirs = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="np")
    np.testing.assert_allclose(ours(tmp_path, shape, "sound.wav"), theirs[extractor.model_input_names[0]], atol=1e-4)
