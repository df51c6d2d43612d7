import pytest

from lockstep._check.classifiers import has_top1
from lockstep._config.specs import CheckSpec
from lockstep._onnx.model import load_model
from support import Graph


def plain(g, x):
    return x


@pytest.mark.parametrize(
    ("head", "width", "names", "has_labels", "is_shown"),
    [
        (plain, 7, ["logits"], False, True),
        (lambda g, x: g.Softmax(x), 7, ["y"], False, True),
        (lambda g, x: g.ArgMax(x, axis=1), 7, ["y"], False, True),
        (plain, 1000, ["y"], False, True),
        (plain, 7, ["y"], True, True),
        (plain, 7, ["y"], False, False),
        (plain, 1000, ["image_embeds"], False, False),
        (plain, 100, ["scores", "boxes"], False, False),
        (lambda g, x: g.Add(x, g.RandomNormalLike(x)), 7, ["logits"], True, False),
    ],
)
def test_only_a_checked_classifier_has_a_top1(tmp_path, head, width, names, has_labels, is_shown):
    g = Graph()
    last = head(g, g.MatMul(g.Flatten(g.input("image", 1, 3, 2, 2)), g.weights(12, width)))
    for name in names:
        g.output(last, name=name)
    assert has_top1(load_model(g.save(tmp_path / "m.onnx")), CheckSpec(), has_labels=has_labels) == is_shown
