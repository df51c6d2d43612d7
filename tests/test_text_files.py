"""Encodings, class lists and label tables, as people save them."""

import json

import numpy as np
import pytest

from lockstep._base.errors import UsageError
from lockstep._base.text_files import TextReader
from lockstep._workload.data.classes import Classes
from lockstep._workload.data.labels import labels_by_file, labels_in_order
from support import Graph


@pytest.mark.parametrize(
    ("text", "encoding", "named"),
    [
        ("café noir\nthe café is open\n", "utf-8", None),
        ("café noir\n", "utf-8-sig", None),
        ("x+AGEAYg-y ~{ab~}\n", "ascii", None),
        ("café noir\n", "utf-16", "UTF-16"),
        ("cat\ndog\nbird\n", "utf-16-le", "UTF-16-LE"),
        ("café noir\nthe café is open\n", "cp1252", "CP1252"),
        ("chat\nchien\nélan\n", "cp1252", "CP1252"),
        ("niño\nniña\nperro\n", "cp1252", "CP1252"),
        ("5 °C\n", "cp1252", "CP1252"),
        ("猫\n狗\n鸟\n", "gbk", "GB18030"),
        ("file,label\na.png,猫\nb.png,狗\n", "gbk", "GB18030"),
        ("猫が好きです\n犬が好きです\n", "cp932", "CP932"),
        ("кошка\nсобака\nптица\n", "cp1251", "CP1251"),
    ],
)
def test_an_encoding_other_than_utf_8_is_found_and_named(tmp_path, text, encoding, named):
    (tmp_path / "a").write_text(text, encoding=encoding, newline="\r\n")
    reader = TextReader()
    assert reader.read(tmp_path / "a", "it") == text
    assert [f"in the encoding {named};" in note for note in reader.notes] == ([True] if named else [])


@pytest.mark.parametrize("text", ["我喜欢猫\n", "café\n"])
def test_a_stray_byte_in_utf_8_is_named_and_garbles_nothing(tmp_path, text):
    (tmp_path / "a").write_bytes(text.encode() + b"it\x92s\n")
    with pytest.raises(UsageError, match="line 2: the byte 0x92 is not valid in the encoding UTF-8"):
        TextReader().read(tmp_path / "a", "it")


def test_the_flag_sets_the_encoding_of_the_data_but_not_of_the_vocabulary(lockstep, tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nżółw\n", encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    (tmp_path / "in.txt").write_text("żółw\n", encoding="cp1250")
    graph = Graph()
    graph.output(graph.input("input_ids", 1, 4, dtype="int64"), name="y")
    flags = ["--inputs", "in.txt", "--save-outputs", "--encoding"]
    outcome = lockstep.run(graph.save(tmp_path / "m.onnx"), "onnxruntime", flags=[*flags, "cp1250"])
    assert np.load(outcome.folder / outcome.case["results"][0]["outputs_file"])["y"].tolist() == [[2, 4, 3, 0]]
    assert lockstep.run("m.onnx", "onnxruntime", flags=[*flags, "base64"]).code == 2


def classes_of(tmp_path, text, count=3):
    (tmp_path / "classes").write_text(text)
    return Classes.read(tmp_path / "classes", {}, count, TextReader())


@pytest.mark.parametrize("count", [3, None])
@pytest.mark.parametrize(
    "text",
    [
        "cat\ndog\nbird\n",
        "0 cat\n1 dog\n2 bird\n",
        "2: bird\n0: cat\n1: dog\n",
        "id,name\n0,cat\n1,dog\n2,bird\n",
        "\tname\n0\tcat\n1\tdog\n2\tbird\n",
        "names:\n  0: cat\n  1: 'dog'\n  2: bird\n",
        "1. cat\n2. dog\n3. bird\n",
        "bird,2\ncat,0\ndog,1\n",
        "{0: 'cat',\n 1: 'dog, hound',\n 2: \"bird\"}\n",
        "{0: 'cat', 1: 'dog', 2: 'bird'}",
        "CLASSES = ('cat', 'dog', 'bird')",
        json.dumps({"bird": 2, "cat": 0, "dog": 1}),
        json.dumps({"0": ["n01", "cat"], "1": ["n02", "dog"], "2": ["n03", "bird"]}, indent=1),
        json.dumps({"id2label": {"0": "cat", "1": "dog", "2": "bird"}, "other": None}),
    ],
)
def test_every_form_of_class_list_gives_the_models_order(tmp_path, text, count):
    assert classes_of(tmp_path, text, count).numbered(["bird", "cat", "dog"], "", []) == [2, 0, 1]


@pytest.mark.parametrize(
    "names",
    [
        ["class 2", "class 1", "class 3"],
        ["5 euro", "10 euro", "1 euro"],
        ["3", "1", "2"],
        ["3 stars", "2 stars", "1 star"],
        ["Boeing 0", "Airbus 2", "Cessna 1"],
    ],
)
def test_a_number_that_belongs_to_a_name_does_not_move_it(tmp_path, names):
    assert classes_of(tmp_path, "\n".join(names)).numbered(names, "", []) == [0, 1, 2]


@pytest.mark.parametrize(
    ("text", "labels", "message"),
    [
        ("chat\nchien\noiseau", ["bird", "cat", "dog"], "which of the model's classes is 'bird'"),
        ("1 cat\n2 dog\n3 bird", ["1", "2"], "counts from 1"),
        ("{0: 'cat', 1: 'dog', 5: 'bird'}", ["cat"], "with no gaps"),
    ],
)
def test_a_class_list_is_never_ignored(tmp_path, text, labels, message):
    with pytest.raises(UsageError, match=message):
        classes_of(tmp_path, text).numbered(labels, "", [])


@pytest.mark.parametrize(
    "text",
    [
        "\tlabel\n0\t2\n1\t2\n2\t0\n",
        ",label\n0,2\n1,2\n2,0\n",
        "\tlabel\tscore\n7\t2\t1\n3\t2\t1\n5\t0\t1\n",
        '"label"\n"1"\t2\n"2"\t2\n"3"\t0\n',
        "   label\n0      2\n1      2\n2      0\n",
        "\t2\n\t2\n\t0\n",
        "label\tscore\n\t2\t1\n\t2\t1\n\t0\t1\n",
    ],
)
def test_an_index_column_is_not_taken_for_the_labels(tmp_path, text):
    (tmp_path / "labels").write_text(text)
    assert labels_in_order(tmp_path / "labels", 3, Classes({}, 3), TextReader()) == [2, 2, 0]


def test_an_index_column_does_not_stand_in_for_labels_that_are_missing(tmp_path):
    (tmp_path / "labels").write_text("\tlabel\n0\t\n1\t\n2\t\n")
    with pytest.raises(UsageError, match="line 2 has no label"):
        labels_in_order(tmp_path / "labels", 3, Classes({}, 3), TextReader())


def test_a_column_without_a_title_does_not_shift_the_labels(tmp_path):
    files, path = [tmp_path / "a.png", tmp_path / "b.png"], tmp_path / "labels"
    path.write_text("file,label\na.png,0,1\nb.png,1,0\n")
    assert [*labels_by_file(path, files, tmp_path, TextReader()).values()] == ["0", "1"]
    path.write_text("label,score\n1,0,1\n2,1,0\n")
    with pytest.raises(UsageError, match="a cell short"):
        labels_in_order(path, 2, Classes({}, 3), TextReader())


def test_a_log_may_hold_the_noise_of_a_serial_line(tmp_path):
    (tmp_path / "log").write_bytes("耗时".encode() + b"\xff\0\n")
    assert TextReader().read(tmp_path / "log", "it", from_a_console=True) == "耗时\\xff\n"
