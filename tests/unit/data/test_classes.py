import json

import pytest

from lockstep._base.errors import UsageError
from lockstep._base.text_files import TextReader
from lockstep._data.classes import Classes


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
