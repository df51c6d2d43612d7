"""A model's own processors, through the service. tests/with_torch/check_processors.py has their many settings."""

import json

import numpy as np
import soundfile
from PIL import Image

from support import Graph


def echo(folder, name, *shape, dtype="float32"):
    folder.mkdir()
    graph = Graph()
    graph.output(graph.input(name, *shape, dtype=dtype), name="y")
    graph.save(folder / "m.onnx")
    return folder


def test_each_case_of_a_suite_gets_its_own_processor(lockstep, tmp_path):
    images = echo(tmp_path / "images", "pixel_values", "n", 3, "h", "w")
    config = {"image_processor_type": "MobileViTImageProcessor", "size": 8, "crop_size": 4}
    (images / "preprocessor_config.json").write_text(json.dumps(config))
    Image.new("RGB", (12, 9), (255, 51, 0)).save(images / "in.png")

    audio = echo(tmp_path / "audio", "input_values", 1, 800)
    config = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 8000, "do_normalize": True}
    (audio / "preprocessor_config.json").write_text(json.dumps(config))
    (audio / "in").mkdir()
    (audio / "in" / "a.wav").write_bytes(b"RIFF and no more")
    soundfile.write(audio / "in" / "b.ogg", np.sin(np.arange(900) / 3) / 9, 8000)
    Image.new("RGB", (4, 4)).save(audio / "in" / "cover.jpg")

    text = echo(tmp_path / "text", "input_ids", 1, 5, dtype="int64")
    (text / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\n[PAD]\n[MASK]\ncafe\ncafé\n")
    (text / "tokenizer_config.json").write_text('{"padding_side": "left", "strip_accents": false}')
    (text / "in.txt").write_text("Café")

    files = {"images": "in.png", "audio": "in", "text": "in.txt"}
    tables = (f"[[models]]\nname = '{x}'\nmodel = '{x}/m.onnx'\ninputs = '{x}/{file}'\n" for x, file in files.items())
    (tmp_path / "s.toml").write_text("".join(tables))
    flags = ["--save-outputs", "--verbose"]
    outcome = lockstep.run("s.toml", "onnxruntime", command="suite", flags=flags, iterations=1)
    assert outcome.code == 0, outcome
    pixels, sound, tokens = (
        np.load(outcome.folder / x["results"][0]["outputs_file"])["y"] for x in outcome.report["cases"]
    )
    np.testing.assert_allclose(pixels[0].reshape(3, 16).T, [[0, 0.2, 1]] * 16, atol=1e-6)
    np.testing.assert_allclose([sound.mean(), sound.std()], [0, 1], atol=1e-3)
    assert tokens.tolist() == [[3, 3, 1, 6, 2]]
    assert "the model's own MobileViTImageProcessor" in outcome.text
    assert "1 recording, 1 cut short at 0.1 s; skipped files: 1 of other kinds, 1 unreadable" in outcome.text
