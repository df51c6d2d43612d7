import numpy as np
import onnx
import pytest
from markupsafe import escape
from PIL import ExifTags, Image

import lockstep
from lockstep._api.memory_data import saved_data
from stored_files import SAMPLE


def test_dir_shows_the_public_names():
    assert {"run", "compare", "locate", "bisect", "fuzz", "keep_services", "Report"} < {*dir(lockstep)}
    assert all(getattr(lockstep, name) for name in dir(lockstep))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lockstep.suite("ops", resume=True), "resume needs `out`"),
        (lambda: lockstep.fuzz(resume=True), "resume needs `out`"),
        (lambda: lockstep.fuzz(graphs=0), "graphs must be at least 1"),
        (lambda: lockstep.run(3), "the model is a int, but must be a path"),
        (lambda: lockstep.run(onnx.ModelProto(), example_inputs=1), "example_inputs go with a torch.nn.Module"),
        (lambda: lockstep.run("ops:matmul", inputs=[]), "inputs is empty"),
        (lambda: lockstep.run("ops:matmul", inputs=iter([])), "inputs is a list_iterator"),
        (lambda: lockstep.run("ops:matmul", labels=[[1], [1, 2]]), "labels cannot be read"),
        (lambda: lockstep.run("ops:matmul", classes=10), "classes cannot be read"),
        (lambda: lockstep.run("ops:matmul", expected=[np.zeros(1)] * 2), "give them as a dict"),
        (lambda: lockstep.compare(SAMPLE, 3), "compare takes reports or their paths"),
        (lambda: lockstep.bisect("m.onnx", "tvm", "1", "2", on="colour"), "on is outputs or speed"),
    ],
)
def test_a_bad_argument_is_a_usage_error(call, message):
    with pytest.raises(lockstep.UsageError, match=message):
        call()


@pytest.mark.parametrize(
    ("given", "are_texts"),
    [
        (["A fine film.", "Dull", "See a/b.txt", "x" * 5000], True),
        (["good", "bad"], True),
        (["这部电影很好"], True),
        ("One sentence alone", True),
        ("reviews", False),
        (["mistyped.npz"], False),
        (["my reviews.txt"], False),
        (["data/a", "data/b"], False),
    ],
)
def test_sentences_are_told_from_file_names(given, are_texts, tmp_path):
    found = saved_data({"inputs": given}, tmp_path)["inputs"]
    items = [given] if isinstance(given, str) else given
    assert ([path.read_text() for path in sorted(found.iterdir())] if are_texts else found) == items


def test_texts_keep_their_order_and_their_lines(tmp_path):
    texts = [f"text {number}\nin two lines" for number in range(12)]
    assert [path.read_text() for path in sorted(saved_data({"inputs": texts}, tmp_path)["inputs"].iterdir())] == texts


def test_arrays_stay_in_memory(tmp_path):
    assert saved_data({"inputs": {"x": (array := np.zeros(3))}}, tmp_path)["inputs"][0]["x"] is array


def test_a_report_shows_itself_briefly_as_text_as_html_and_as_rows():
    report = lockstep.Report.model_validate_json(SAMPLE.read_text())
    labels = [result.label for case in report.cases for result in case.results]
    assert len(repr(report)) < 3000
    assert len(repr(report.cases[0])) + len(repr(report.cases[0].results[0])) < 4000
    assert all(label in repr(report) and escape(label) in report._repr_html_() for label in labels)
    assert "<style" not in report._repr_html_()
    assert [row["label"] for row in report.rows()] == labels


def test_a_report_is_compared_like_its_file():
    found = lockstep.compare(lockstep.Report.model_validate_json(SAMPLE.read_text()), SAMPLE)
    assert {entry.outputs for entry in found.entries} <= {"identical", None}
    assert found.verdict.upper() in repr(found)


def test_a_list_of_one_expected_output_is_that_output(tmp_path):
    assert saved_data({"expected": [np.zeros((2, 8))]}, tmp_path)["expected"].shape == (2, 8)


def test_an_image_is_turned_as_its_file_would_be(tmp_path):
    image = Image.new("RGB", (4, 2))
    image.getexif()[ExifTags.Base.Orientation] = 6
    [path] = saved_data({"inputs": [image]}, tmp_path)["inputs"].iterdir()
    assert Image.open(path).size == (2, 4)
