"""What a model is fed, against what transformers and timm make of the same files."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import timm
import transformers
from PIL import Image

from lockstep._base.errors import BackendFailure, UsageError
from lockstep._config.specs import CaseSpec
from lockstep._models.sources import Source
from lockstep._workload.loading import load_workload
from lockstep_services.engine_api import Unsupported
from lockstep_services.engines.pytorch.processors import ProcessorRunner
from lockstep_services.tools import tokenizer
from support import Graph


class Here:
    """Runs the service's code in this process. tests/integration/test_processors.py goes through the service."""

    def __init__(self, folder):
        self._folder = folder

    def open(self, kind, files, _example):
        try:
            runner = ProcessorRunner(SimpleNamespace(model=files[0], settings={"processor": kind}))
        except Unsupported as refusal:
            raise BackendFailure("unsupported", str(refusal)) from refusal

        def process(sample):
            runner.load({"sample": sample})
            runner.run()
            return runner.outputs()

        process.settings = json.loads(runner.build.options["settings"])
        return process

    def tokenizer(self, files, *, names_class):
        (self._folder / "saved").mkdir(exist_ok=True)
        options = {"names_class": json.dumps(names_class)}
        return tokenizer.transform(SimpleNamespace(source=files[0], options=options, folder=self._folder / "saved"))[1][
            0
        ]


def workload(folder, file, inputs, dtype="float32", **options):
    graph = Graph()
    for name, shape in inputs.items():
        graph.output(
            graph.input(name, *shape, dtype="int64" if name == "attention_mask" else dtype), name=f"{name}_out"
        )
    spec = CaseSpec.of(str(graph.save(folder / "m.onnx")), sources=(folder / file,)).with_options(options)
    return load_workload(spec, Source(folder / "m.onnx", folders=[folder]), Here(folder))


def ours(folder, shape, **options):
    return workload(folder, "photo.png", {"x": shape}, **options).input_sets[0]["x"]


def photo(folder, height=97, width=150):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    image.save(folder / "photo.png")
    return image


def save_config(folder, kind, **settings):
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": f"{kind}ImageProcessor", **settings})
    )
    return getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(folder)


KINDS = (
    "Beit Bit Blip ChineseCLIP CLIP ConvNext DeiT Detr Donut DPT EfficientNet Levit MobileNetV1 MobileNetV2 MobileViT "
    "OwlViT Owlv2 PoolFormer Pvt Segformer Siglip ViT Yolos"
)
CONFIGS = [
    *((kind, {"size": 64, "crop_size": 48}) for kind in KINDS.split()),
    ("ConvNext", {"size": 384}),
    ("RTDetr", {"size": {"height": 64, "width": 96}}),
    ("CLIP", {"size": 64, "do_center_crop": False}),
    ("Detr", {"size": {"shortest_edge": 64, "longest_edge": 77}}),
    ("ViT", {"size": [32, 48], "do_rescale": False, "do_normalize": False}),
    ("EfficientNet", {"rescale_offset": True, "rescale_factor": 2 / 255}),
]


@pytest.mark.parametrize(("kind", "settings"), CONFIGS, ids=str)
def test_an_images_tensor_is_the_librarys(tmp_path, kind, settings):
    theirs = save_config(tmp_path, kind, **settings)(photo(tmp_path), return_tensors="np")["pixel_values"]
    np.testing.assert_array_equal(ours(tmp_path, ("n", 3, "h", "w")), np.float32(theirs))


@pytest.mark.parametrize("shape", [(97, 150), (131, 90)])
@pytest.mark.parametrize(
    "config",
    [
        {"input_size": [3, 64, 64], "crop_pct": 0.875, "interpolation": "bicubic"},
        {"input_size": [3, 64, 48], "crop_pct": 0.95, "interpolation": "bilinear"},
        {"input_size": [3, 64, 64], "crop_pct": 0.9, "crop_mode": "squash"},
        {"input_size": [3, 64, 64], "crop_pct": 1.0, "crop_mode": "border"},
    ],
    ids=str,
)
def test_a_timm_models_tensor_is_timms(tmp_path, config, shape):
    config = {**config, "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.25, 0.3]}
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": config}))
    theirs = timm.data.create_transform(**timm.data.resolve_data_config(config))(photo(tmp_path, *shape))[None].numpy()
    np.testing.assert_array_equal(ours(tmp_path, theirs.shape), theirs)


def test_the_config_inside_a_processors_wins(tmp_path):
    save_config(tmp_path, "ViT", size=7)
    inner = {"image_processor_type": "CLIPImageProcessor", "size": 40, "crop_size": 32}
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": inner}))
    photo(tmp_path)
    assert ours(tmp_path, ("n", 3, "h", "w")).shape == (1, 3, 32, 32)


@pytest.mark.parametrize(
    ("kind", "settings", "flags", "changed"),
    [
        ("ConvNext", {"size": 64}, {"mean": "0.1,0.2,0.3"}, {"image_mean": [0.1, 0.2, 0.3]}),
        ("ConvNext", {"size": 64}, {"crop": 64}, {}),
        ("CLIP", {"size": 64, "crop_size": 48}, {"resize": 80}, {"size": 80}),
        ("CLIP", {"size": 64, "crop_size": 48}, {"crop": 36}, {"size": 48, "crop_size": 36}),
        ("MobileViT", {"size": 64, "crop_size": 48}, {"crop": 36}, {"size": 48, "crop_size": 36}),
        ("MobileViT", {"size": 64, "crop_size": 48}, {"channel_order": "rgb"}, {"do_flip_channel_order": False}),
        ("DeiT", {"size": 64, "crop_size": 48}, {"crop": 36}, {"size": 48, "crop_size": 36}),
        ("EfficientNet", {"size": 64}, {"resize": "40x40"}, {"size": 40}),
    ],
    ids=str,
)
def test_a_flag_changes_only_its_own_step(tmp_path, kind, settings, flags, changed):
    theirs = save_config(tmp_path, kind, **settings | changed)(photo(tmp_path), return_tensors="np")["pixel_values"]
    save_config(tmp_path, kind, **settings)
    np.testing.assert_allclose(ours(tmp_path, ("n", 3, "h", "w"), **flags), theirs, atol=1e-3)


def test_a_model_of_another_size_and_layout_keeps_the_processors_values(tmp_path):
    theirs = save_config(tmp_path, "ViT", size=40)(photo(tmp_path), return_tensors="np")["pixel_values"]
    save_config(tmp_path, "ViT", size=64)
    np.testing.assert_allclose(ours(tmp_path, (1, 40, 40, 3)), theirs.transpose(0, 2, 3, 1), atol=1e-4)


def test_a_processor_that_transformers_lacks_is_named(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "OwnImageProcessor", "size": 8}')
    photo(tmp_path)
    found = workload(tmp_path, "photo.png", {"x": ("n", 3, "h", "w")})
    assert found.input_sets[0]["x"].shape == (1, 3, 8, 8)
    assert [note.facts["name"] for note in found.notes if note.severity == "warning"] == ["OwnImageProcessor"]


def recording(folder, extractor):
    sound = np.float32(np.random.default_rng(0).normal(0, 0.1, 20000) * np.sin(np.arange(20000) / 900))
    soundfile.write(folder / "sound.wav", sound, extractor.sampling_rate, "FLOAT")
    extractor.save_pretrained(folder)
    return sound


@pytest.mark.parametrize(
    ("extractor", "shape"),
    [
        (transformers.WhisperFeatureExtractor(), ("n", 80, 3000)),
        (transformers.WhisperFeatureExtractor(feature_size=128), ("n", "bands", "frames")),
        (transformers.Wav2Vec2FeatureExtractor(), ("n", "samples")),
        (transformers.Wav2Vec2FeatureExtractor(do_normalize=False, sampling_rate=8000), ("n", "samples")),
        (transformers.ASTFeatureExtractor(), ("n", 1024, 128)),
        (transformers.SeamlessM4TFeatureExtractor(), ("n", "frames", 160)),
    ],
    ids=["whisper", "whisper with 128 bands", "wav2vec2", "wav2vec2 at 8 kHz", "ast", "w2v-bert"],
)
def test_the_features_of_a_recording_are_the_librarys(tmp_path, extractor, shape):
    theirs = extractor(recording(tmp_path, extractor), sampling_rate=extractor.sampling_rate, return_tensors="np")
    found = workload(tmp_path, "sound.wav", {"x": shape}).input_sets[0]["x"]
    np.testing.assert_array_equal(found, theirs[extractor.model_input_names[0]])


def test_a_padded_recording_gets_its_mask(tmp_path):
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    theirs = extractor(recording(tmp_path, extractor), sampling_rate=16000, padding="max_length", max_length=24000)
    found = workload(tmp_path, "sound.wav", dict.fromkeys(theirs, (1, 24000))).input_sets[0]
    for name, values in theirs.items():
        np.testing.assert_allclose(found[name], values, atol=1e-6)


def test_features_that_the_model_does_not_take_are_refused(tmp_path):
    recording(tmp_path, transformers.WhisperFeatureExtractor())
    with pytest.raises(UsageError, match="pass its features as tensors"):
        workload(tmp_path, "sound.wav", {"x": ("samples",)})


WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "cafe", "café", "Café", "Cafe", "東", "京", "東京", "a", "b"]
TEXTS = ["Café 東京", "a b b a café a b b"]


@pytest.mark.parametrize("has_json", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        {"padding_side": "left"},
        {"truncation_side": "left"},
        {"strip_accents": False},
        {"strip_accents": True, "do_lower_case": False},
        {"tokenize_chinese_chars": False},
        {"pad_token": "[MASK]", "tokenizer_class": "DistilBertTokenizer"},
    ],
    ids=str,
)
def test_the_tokens_of_a_text_are_the_librarys(tmp_path, config, has_json):
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    library = transformers.BertTokenizer.from_pretrained(tmp_path)
    if has_json:
        library.save_pretrained(tmp_path)
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    theirs = library(TEXTS, padding="max_length", truncation=True, max_length=7)
    found = workload(tmp_path, "in.txt", dict.fromkeys(theirs, (2, 7)), "int64").input_sets[0]
    assert {name: array.tolist() for name, array in found.items()} == dict(theirs)
