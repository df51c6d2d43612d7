import pytest

from lockstep._config.specs import CheckSpec
from lockstep._render.sentences import sentence
from lockstep._schema.compression import Compression, Stage
from lockstep._schema.outputs import Accuracy
from lockstep._schema.verdicts import judge
from lockstep._workflows.compress.loss import loss_of


@pytest.mark.parametrize(
    ("before", "after", "rel_rms", "limits", "code"),
    [
        ({"top1": 1}, {"top1": 0.08}, 0.1, {}, 1),
        ({"top1": 0.9}, {"top1": 0.85}, 0.9, {}, 0),
        ({"top1": 0.9}, {"top1": 0.84}, 0.01, {}, 1),
        ({"top1": 0.9}, {"top1": 0.5}, 0.9, {"max_drop": "50"}, 0),
        ({"top1": 0.9}, {"top1": 0.5}, 0.9, {"min_accuracy": "40%"}, 0),
        ({"metric": -40}, {"metric": -41}, 0.9, {}, 0),
        ({"metric": -40}, {"metric": -43}, 0.01, {}, 1),
        ({}, {"agreement": 0.85}, 0.1, {}, 0),
        ({}, {"agreement": 0.5}, 0.1, {}, 1),
        ({}, {}, 0.29, {}, 0),
        ({}, {}, 0.31, {}, 1),
        ({}, {}, 0.31, {"max_error": 0.5}, 0),
        ({}, {}, 0.1, {"max_error": 0.05}, 1),
        ({}, {}, None, {}, 3),
    ],
)
def test_the_loss_has_a_limit_with_labels_and_without(before, after, rel_rms, limits, code):
    baseline = Stage(name="baseline", accuracy=Accuracy(samples=100, **before))
    stage = Stage(name="quantize", accuracy=Accuracy(samples=100, **after), rel_rms=rel_rms)
    record = Compression(stages=[baseline, stage], metric="score" if "metric" in before else None)
    found = [*loss_of(record, stage, CheckSpec(**limits))]
    assert judge(found).exit_code == code
    assert all(map(sentence, found))


@pytest.mark.parametrize(("before", "after", "code"), [(0.1, 2.0, 0), (0.9, 0.1, 0), (0.9, 0.8, 1)])
def test_without_labels_the_users_own_training_is_not_taken_for_a_loss(before, after, code):
    stages = [Stage(name="baseline"), Stage(name="quantize", rel_rms=before), Stage(name="trained", rel_rms=after)]
    assert judge(loss_of(Compression(stages=stages), stages[-1], CheckSpec())).exit_code == code
