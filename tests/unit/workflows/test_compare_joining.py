import pytest

from lockstep._schema.report import Case
from lockstep._workflows.compare.joining import joined


@pytest.mark.parametrize(
    ("old", "new", "successors"),
    [
        ({"net": "net.py:build"}, {"build": "/x/net.py:build"}, ["build"]),
        ({"build": "net.py:build"}, {"net": "net.py:build"}, ["net"]),
        ({"net b=2": "net.py:f"}, {"f b=1": "net.py:f", "f b=2": "net.py:f"}, ["f b=2"]),
        ({"build": "a.py:build"}, {"b:build": "b.py:build", "a:build": "a.py:build"}, ["a:build"]),
        ({"net": "net.py:build"}, {"net": "all.py:net", "build": "net.py:build"}, ["build"]),
        ({"net": "net.onnx"}, {"build": "net.py:build"}, ["build"]),
        ({"small": "net.py:small"}, {"large": "net.py:large"}, [None]),
        ({"mine": "net.py:build"}, {"build": "net.py:build"}, [None]),
        ({"a": "a.onnx", "b": "b.onnx"}, {"b": "c.onnx"}, [None, "b"]),
    ],
)
def test_cases_join_across_the_names_of_a_factory(old, new, successors):
    pairs, _ = joined(*([Case(name=name, model=model) for name, model in side.items()] for side in (old, new)))
    assert [successor and successor.name for _, successor in pairs] == successors
