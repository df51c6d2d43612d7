"""Each kind of input and label, through real services. The models pass their input on, so that it can be seen."""

import gzip
import io
import json
import pickle
import struct

import numpy as np
import onnx
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from support import Graph, assert_all_agree

COLOURS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}


def echo(folder, *shape, dtype="float32"):
    g = Graph()
    g.output(g.input("x", *shape, dtype=dtype), name="y")
    return g.save(folder / "echo.onnx")


def seen(lockstep, model, *flags):
    outcome = lockstep.run(model, "onnxruntime", flags=[*flags, "--save-outputs"], iterations=1)
    assert outcome.code == 0, outcome
    return outcome, dict(np.load(outcome.folder / outcome.case["results"][0]["outputs_file"]))


@pytest.fixture
def colours(tmp_path):
    """Its classes are blue, green and red, and then three that never win."""
    g = Graph()
    means = g.Flatten(g.GlobalAveragePool(g.input("image", "batch", 3, 8, 8)))
    g.output(g.Add(g.MatMul(means, np.eye(3, 6)[::-1].copy()), -np.arange(6) / 100), name="scores")
    return g.save(tmp_path / "colours.onnx")


def photos(folder):
    """Seven, of which the last is in the wrong folder. Returns each one's path and label."""
    rows = [(name, colour) for name, colour in COLOURS.items() for _ in range(2)] + [("red", COLOURS["blue"])]
    for index, (name, colour) in enumerate(rows):
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 9), colour).save(folder / name / f"été {index}.png")
    return [(f"{name}/été {index}.png", [*COLOURS].index(name)) for index, (name, _) in enumerate(rows)]


def accuracy(outcome, label="onnxruntime"):
    assert outcome.code in (0, 1), outcome
    found = outcome.results[label]["accuracy"]
    return found["samples"], round(found["top1"] * found["samples"])


def test_images_of_every_kind_give_the_pixels_that_a_viewer_shows(lockstep, tmp_path):
    folder = tmp_path / "mes photos"
    (folder / "deep" / ".cache").mkdir(parents=True)
    grey = np.array([[0, 51], [102, 255]], np.uint8)
    colour = np.stack([grey, 255 - grey, grey.T], -1)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(grey).save(folder / "a.PNG")
    Image.fromarray(colour).quantize().save(folder / "b.png")
    Image.fromarray(colour).convert("RGBA").save(folder / "c.png")
    Image.fromarray(colour).convert("CMYK").save(folder / "d.tif")
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "deep" / "e.png")
    Image.fromarray(np.rot90(colour)).save(folder / "f.png", exif=turned)
    for name in (".hidden.png", "deep/.cache/g.png", "notes.md"):
        (folder / name).write_bytes((folder / "a.PNG").read_bytes())
    (folder / "broken.JPG").write_bytes(b"\xff\xd8\xff\xe0 and no more")
    outcome, outputs = seen(lockstep, echo(tmp_path, 6, 2, 2, 3), "--inputs", folder, "--white", 255)
    as_colour = np.stack([grey] * 3, -1)
    np.testing.assert_allclose(outputs["y"], [as_colour, colour, colour, colour, as_colour, colour], atol=1e-4)
    assert "6 images; skipped files:" in outcome.text
    assert all(part in outcome.text for part in ("2 hidden", "1 unreadable", "1 of other kinds"))


@pytest.mark.parametrize("origin", ["flags", "flags to 255", "config"])
def test_resize_crop_mean_std_and_channel_order(lockstep, tmp_path, origin):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8))
    image.save(tmp_path / "one.png")
    mean, std = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.25, 0.5])
    scale = 255 if origin == "flags to 255" else 1
    flags = [
        "--resize",
        10,
        "--crop",
        8,
        "--mean",
        ",".join(map(str, mean * scale)),
        "--std",
        ",".join(map(str, std * scale)),
    ]
    if origin == "config":
        config = {"size": 8, "crop_pct": 0.8, "resample": 2, "image_mean": [*mean], "image_std": [*std]}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    model = echo(tmp_path, "n", 3, "h", "w")
    _, outputs = seen(lockstep, model, "--inputs", "one.png", "--channel-order", "bgr", *flags * (origin != "config"))
    pixels = np.asarray(image.resize((15, 10), Image.Resampling.BILINEAR))[1:9, 3:11, ::-1] / 255
    mean, std = (mean[::-1], std[::-1]) if origin == "config" else (mean, std)  # a config's follow their colours
    np.testing.assert_allclose(outputs["y"][0], ((pixels - mean) / std).transpose(2, 0, 1), atol=1e-5)


def test_npy_json_and_test_data_folders_give_the_same(lockstep, tmp_path):
    g = Graph()
    g.output(g.Add(g.input("a", 2), g.input("b", 2)), name="sum")
    model, arrays = g.save(tmp_path / "m.onnx"), {"a": np.float32([1, 2]), "b": np.float32([0.5, -4])}
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    text = json.dumps({name: array.tolist() for name, array in arrays.items()}, indent=1)
    (tmp_path / "in.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for flags in (["--inputs", "b.npy", "--inputs", "a.npy"], ["--inputs", "in.json"]):
        assert seen(lockstep, model, *flags)[1]["sum"].tolist() == [1.5, -2]
    for number, total in ((2, [1.5, -2]), (10, [1.5, 7])):
        (folder := tmp_path / "zoo" / f"test_data_set_{number}").mkdir(parents=True)
        for name, array in {"input_0": arrays["a"], "input_1": arrays["b"], "output_0": np.float32(total)}.items():
            onnx.save_tensor(onnx.numpy_helper.from_array(array), folder / f"{name}.pb")
    outcome = lockstep.run(model, "onnxruntime", flags=["--inputs", "zoo"])
    assert outcome.code == 1
    assert outcome.case["reference"] == "expected"
    assert outcome.case["input_sets"] == 2
    assert "test_data_set_10)" in outcome.results["onnxruntime"]["outputs"][0]["difference"]


def test_text_goes_through_the_tokenizer_beside_the_model(lockstep, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "pad": 1, "café": 2, "noir": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_padding(pad_id=1, direction="left")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "in.txt").write_text("café noir\r\n\r\nnoir x café noir\r\n", encoding="utf-16")
    g = Graph()
    for name in ("input_ids", "attention_mask"):
        g.output(g.input(name, "batch", "length", dtype="int64"), name=f"{name}_seen")
    outcome, outputs = seen(
        lockstep, g.save(tmp_path / "m.onnx"), "--inputs", "in.txt", "--dim", "length=3", "--batch-size", 2
    )
    assert outputs["input_ids_seen"].tolist() == [[1, 2, 3], [3, 0, 2]]
    assert outputs["attention_mask_seen"].tolist() == [[0, 1, 1], [1, 1, 1]]
    assert "2 texts, 1 cut short at 3 tokens" in outcome.text


def test_a_seeded_distribution(lockstep, tmp_path):
    model, flags = echo(tmp_path, 4000), ["--rng", "x:normal(50, scale=2)", "--seed"]
    first, again, other = (seen(lockstep, model, *flags, seed)[1]["y"] for seed in (1, 1, 2))
    assert round(first.mean()) == 50
    assert round(first.std()) == 2
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ({"z": [1, 2]}, [], "It takes 'x' (int32 2)"),
        ({"x": [1, 2, 3]}, [], "but the model takes int32 2"),
        ({"x": [1, 2.5]}, [], "do not fit the model's int32"),
        ({"x": [[1], [2, 3]]}, [], "unequal length"),
        ({"x": ["1", "2"]}, [], "holds text"),
        (None, ["--rng", "x:uniform(0,1)"], "do not fit the model's int32"),
        (None, ["--rng", "x:unifrom(0,1)"], "did you mean 'uniform'?"),
        (None, ["--rng", "x:randint(__import__('os').mkdir('ran'))"], "write NAME:DISTRIBUTION"),
        (None, ["--min-accuracy", "90"], "accuracy needs data"),
        (None, ["--mean", "0.5"], "apply to images"),
    ],
)
def test_bad_inputs_say_what_the_model_expects(lockstep, tmp_path, content, flags, message):
    (tmp_path / "in.json").write_text(json.dumps(content))
    outcome = lockstep.run(echo(tmp_path, 2, dtype="int32"), "onnxruntime", flags=flags or ["--inputs", "in.json"])
    assert outcome.code == 2, outcome
    assert message in outcome.text, outcome
    assert not (tmp_path / "ran").exists()


LISTS = {
    "csv": lambda rows: "file,label\n" + "".join(f"{name},{label}\n" for name, label in rows),
    "spreadsheet": lambda rows: (
        "\ufeffMy labels;;\r\n;;\r\nLabel;Image;\r\n"
        + "".join(f'{label},0;"{name.replace("/", chr(92))}";\r\n\r\n' for name, label in rows[::-1])
    ),
    "imagenet": lambda rows: "".join(f"{name.partition('/')[2]} {label}\n" for name, label in rows),
    "in order": lambda rows: "label\n" + "".join(f"{label}\n" for _, label in rows),
    "names": lambda rows: "".join(f"{name}\t{[*COLOURS][label].title()}\n" for name, label in rows),
}


@pytest.mark.parametrize("form", ["folders", *LISTS])
def test_labels_for_a_folder_of_images(lockstep, tmp_path, colours, form):
    rows = photos(tmp_path / "photos")
    (tmp_path / "classes.txt").write_text("blue\ngreen\nred\nw\nx\nz\n")
    if form in LISTS:
        (tmp_path / "labels.csv").write_text(LISTS[form](rows), newline="")
    flags = [
        "--inputs",
        "photos",
        "--classes",
        "classes.txt",
        "--batch-size",
        2,
        *["--labels", "labels.csv"] * (form in LISTS),
    ]
    assert accuracy(lockstep.run(colours, "onnxruntime", flags=flags)) == (7, 6)


def numbered_photos(folder):
    folder.mkdir()
    for number in range(1, 13):
        Image.new("RGB", (8, 8), [*COLOURS.values()][number % 3]).save(folder / f"{number}.png")


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [("l.csv", ",id,label\n", "{index},{n},{label}"), ("l.lst", "", "{index}\t{label}.000000\t{n}.png")],
)
def test_an_index_column_is_not_taken_for_the_files(lockstep, tmp_path, colours, name, header, row):
    numbered_photos(tmp_path / "photos")
    (tmp_path / name).write_text(header + "\n".join(row.format(index=n - 1, n=n, label=n % 3) for n in range(1, 13)))
    assert accuracy(lockstep.run(colours, "onnxruntime", flags=["--inputs", "photos", "--labels", name])) == (12, 12)


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        ("0\n" * 12, "", "does 12.png come before 2.png"),
        ("1.png,blue", "My classes\nblue\nb\nc\nd\ne\nf", "has 7 names, and the model has 6"),
        ("1.png,blue", "blue\nblue\nc\nd\ne\nf", "which of the model's classes is 'blue'?"),
    ],
)
def test_labels_that_could_be_shifted_are_refused(lockstep, tmp_path, colours, labels, classes, message):
    numbered_photos(tmp_path / "photos")
    (tmp_path / "labels.txt").write_text(labels)
    (tmp_path / "classes.txt").write_text(classes)
    flags = ["--inputs", "photos", "--labels", "labels.txt", *["--classes", "classes.txt"] * bool(classes)]
    outcome = lockstep.run(colours, "onnxruntime", flags=flags)
    assert outcome.code == 2, outcome
    assert message in outcome.text, outcome


def test_a_model_without_a_batch_gets_one_image_in_colour(lockstep, tmp_path):
    numbered_photos(tmp_path / "photos")
    assert seen(lockstep, echo(tmp_path, 3, 4, 4), "--inputs", "photos")[1]["y"][:, 0, 0].tolist() == [0, 1, 0]


def test_rows_from_shards_and_from_one_file_for_each_input(lockstep, tmp_path):
    g, scores, labels = Graph(), np.asfortranarray(np.eye(3, dtype=np.float32)[[0, 1, 2, 2]]), [0, 1, 2, 0]
    g.output(g.Add(g.input("a", "n", 3), g.input("b", "n", 3)))
    model = g.save(tmp_path / "m.onnx")
    (tmp_path / "shards").mkdir()
    for name, array in (("a", scores), ("b", scores), ("l", labels)):
        np.save(tmp_path / f"{name}.npy", array)
        np.savez(tmp_path / "shards" / f"{name}.npz", a=scores, b=scores, labels=labels)
    assert accuracy(lockstep.run(model, "onnxruntime", flags=["--inputs", "shards"])) == (12, 9)
    flags = ["--inputs", "a.npy", "--inputs", "b.npy", "--labels", "l.npy"]
    assert accuracy(lockstep.run(model, "onnxruntime", flags=flags)) == (4, 3)


def _record(label, payload, parts=1):
    data, magic = struct.pack("<IfQQ", 0, label, 0, 0) + payload, struct.pack("<I", 0xCED7230A)
    pieces = [(0, data)] if parts == 1 else [(1, data[:8]), (3, data[12:])]
    return b"".join(magic + struct.pack("<I", flag << 29 | len(x)) + x + bytes(-len(x) % 4) for flag, x in pieces)


@pytest.mark.parametrize("form", ["npz", "npz and npy", "idx", "cifar pickle", "cifar binary", "rec"])
def test_packed_data_sets(lockstep, tmp_path, colours, form):
    labels, shown = [0, 1, 2, 2, 1], [0, 1, 2, 0, 1]
    images = np.array([np.full((32, 32, 3), [*COLOURS.values()][index]) for index in shown], np.uint8)
    planes, flags = images.transpose(0, 3, 1, 2), ["--inputs", "data"]
    with (tmp_path / "data").open("wb") as file:
        if form.startswith("npz"):
            own = {"labels": labels} if form == "npz" else {}
            np.savez_compressed(tmp_path / "data.npz", image=planes[..., :8, :8].copy(), **own)
            np.save(tmp_path / "labels.npy", labels)
            flags = ["--inputs", "data.npz", *["--labels", "labels.npy"] * (not own)]
        elif form == "idx":
            file.write(gzip.compress(struct.pack(">4B4I", 0, 0, 8, 4, *images.shape) + images.tobytes()))
            (tmp_path / "labels").write_bytes(struct.pack(">4BI", 0, 0, 8, 1, 5) + bytes(labels))
            flags += ["--labels", "labels"]
        elif form == "cifar pickle":
            pickle.dump({b"data": planes.reshape(5, -1), b"labels": labels, b"batch_label": b"test"}, file, 2)
        elif form == "cifar binary":
            (tmp_path / "data.bin").write_bytes(
                b"".join(bytes([n]) + x.tobytes() for n, x in zip(labels, planes, strict=True))
            )
            flags = ["--inputs", "data.bin"]
        else:
            for index, (label, image) in enumerate(zip(labels, images, strict=True)):
                Image.fromarray(image).save(encoded := io.BytesIO(), "jpeg")
                file.write(_record(label, encoded.getvalue(), 1 + index % 2))
    assert accuracy(lockstep.run(colours, "onnxruntime", flags=[*flags, "--batch-size", 2])) == (5, 4)


def test_top5_the_gates_and_agreement(lockstep, tmp_path, colours):
    rows = photos(tmp_path / "photos")
    (tmp_path / "labels.txt").write_text(LISTS["csv"]([*rows[:5], (rows[5][0], 5), (rows[6][0], 4)]))
    flags = ["--inputs", "photos", "--labels", "labels.txt", "--tolerance", 100]

    def findings(*gates):
        outcome = lockstep.run(colours, "onnxruntime", "odd=faulty:fault=negate", flags=[*flags, *gates])
        assert outcome.results["onnxruntime"]["accuracy"] | {"agreement": 0} == {
            "samples": 7, "top1": 5 / 7, "top5": 6 / 7, "metric": None, "agreement": 0,
        }  # fmt: skip
        assert "71.43%" in outcome.stdout
        assert "71.43%" in (outcome.folder / "report.html").read_text()
        return [line.partition(":")[0] for line in outcome.case["findings"]]

    assert findings("--min-accuracy", "0.72") == ["onnxruntime", "odd"]
    assert findings("--min-accuracy", "71%", "--max-drop", 72) == ["odd"]
    assert findings("--max-drop", 57) == ["odd"]
    assert findings("--max-drop", 58) == []


def test_a_metric_sees_all_samples_at_once(lockstep, tmp_path, colours):
    (tmp_path / "labels.txt").write_text(LISTS["csv"](photos(tmp_path / "photos")))
    (tmp_path / "own.py").write_text(
        "def wrong(scores, labels):\n    return 10 * len(labels) + (scores.argmax(1) != labels).sum()\n"
    )
    flags = ["--inputs", "photos", "--labels", "labels.txt", "--metric", "own.py:wrong", "--batch-size", 4]
    outcome = lockstep.run(colours, "onnxruntime", flags=[*flags, "--min-accuracy", 72])
    assert outcome.code == 1
    assert outcome.results["onnxruntime"]["accuracy"]["metric"] == 71
    assert "its wrong of 71 is below" in outcome.text


def test_without_labels_a_late_image_that_differs_is_found_and_top1_agreement_given(lockstep, tmp_path, colours):
    photos(tmp_path / "photos")
    # One first run, two more input sets and one timed call come before the fourth image.
    outcome = lockstep.run(
        colours, "onnxruntime", "late=faulty:fault=negate,after=6", flags=["--inputs", "photos"], iterations=1
    )
    assert outcome.code == 1
    assert outcome.case["verdict"] == "mismatch"
    assert 0 < outcome.results["late"]["accuracy"]["agreement"] < 1
    assert outcome.results["late"]["accuracy"]["top1"] is None
    assert "été" in outcome.results["late"]["outputs"][0]["difference"]
    assert_all_agree(lockstep.run(colours, "onnxruntime", "megengine", flags=["--inputs", "photos"]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("blue/été 0.png,0\nblue/gone.png,0\n", "line 2 names no file"),
        ("file,label\nblue/été 0.png,\nblue/été 1.png,0\n", "line 2 has no label"),
        ("0\n1\n", "2 labels, for 7 samples"),
        ("blue/été 0.png,6\n", "label 6 is none of the model's classes"),
        ("blue/été 0.png,bleu\n", "which of the model's classes is 'bleu'?"),
    ],
)
def test_labels_that_do_not_fit(lockstep, tmp_path, colours, text, message):
    photos(tmp_path / "photos")
    (tmp_path / "labels.csv").write_text(text)
    outcome = lockstep.run(colours, "onnxruntime", flags=["--inputs", "photos", "--labels", "labels.csv"])
    assert outcome.code == 2, outcome
    assert message in outcome.text, outcome


def test_a_suite_takes_the_same_settings(lockstep, tmp_path, colours):
    (tmp_path / "labels.txt").write_text(LISTS["csv"](photos(tmp_path / "photos")))
    settings = (
        "model = 'colours.onnx'\ninputs = 'photos'\nlabels = 'labels.txt'\nchannel_order = 'bgr'\nmin_accuracy = 50"
    )
    (tmp_path / "suite.toml").write_text(f"[[models]]\n{settings}\n")
    outcome = lockstep.run("suite.toml", "onnxruntime", command="suite")
    assert outcome.code == 1
    assert accuracy(outcome) == (7, 3)
