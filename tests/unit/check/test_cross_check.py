"""From the backends' outputs to a case's verdict."""

from dataclasses import replace

import numpy as np
import pytest

from lockstep._check.cross_check import Candidate, cross_check
from lockstep._check.pairs import Answer
from lockstep._config.specs import CaseSpec
from lockstep._workload.sources import Source
from lockstep._workload.workload import load_workload
from support import Graph

Y = np.float32([1, -2, 3, 5])


@pytest.fixture
def workload_of(tmp_path):
    """Gives the workload of a model in which each output is the named operator's."""

    def load(**operators):
        g = Graph()
        x = g.input("x", 4)
        for name, operator in operators.items():
            g.output(getattr(g, operator)(x), name=name)
        path = g.save(tmp_path / "m.onnx")
        return load_workload(CaseSpec.of(path), Source(path))

    return load


@pytest.fixture
def workload(workload_of):
    return workload_of(y="Neg")


def gives(label, *arrays, **fields):
    """A backend with one `y` for each input set."""
    return Candidate(label, [Answer(index, {"y": array}) for index, array in enumerate(arrays)], **fields)


def test_outputs_within_the_tolerance_agree(workload):
    found = cross_check(workload, [gives("a", Y), gives("b", Y * 1.00001), gives("c", Y)])
    assert found.verdict == "agree"
    assert found.summary == "a, b and c agree"
    assert found.agrees == {"a": True, "b": True, "c": True}
    assert [pair.labels for pair in found.pairs] == [("a", "b"), ("a", "c"), ("b", "c")]
    assert found.outputs["b"][0].rel_rms == pytest.approx(1e-5, rel=0.02)
    assert found.warnings == []


def test_a_mismatch_names_who_differs_and_in_which_output(workload):
    found = cross_check(workload, [gives("a", Y), gives("b", -Y), gives("c", Y)])
    assert found.verdict == "mismatch"
    assert found.summary == "b differs from a and c"
    assert found.agrees == {"a": True, "b": False, "c": True}
    assert [pair.agrees for pair in found.pairs] == [False, True, False]
    assert found.pairs[0].differences[0].startswith("output 'y': rel_rms 2 is above")


def test_an_error_just_over_the_tolerance_is_not_called_another_order(workload):
    dense = np.linspace(-1, 1, 50_000, dtype=np.float32)
    noisy = dense + np.random.default_rng(0).normal(0, 7e-5, dense.size).astype(np.float32)
    [difference] = cross_check(workload, [gives("a", dense), gives("b", noisy)]).pairs[0].differences
    assert "another order" not in difference


def test_the_first_backend_may_be_the_odd_one_out(workload):
    found = cross_check(workload, [gives("a", -Y), gives("b", Y), gives("c", Y)])
    assert found.summary == "a differs from b and c"


def test_a_mismatch_in_a_later_input_set_is_found_and_placed(workload):
    found = cross_check(workload, [gives("a", Y, Y, Y), gives("b", Y, Y, -Y)])
    assert found.verdict == "mismatch"
    assert found.pairs[0].differences[0].endswith("(input set 3)")


def test_two_that_agree_only_with_the_reference_get_a_warning(workload):
    found = cross_check(workload, [gives("a", Y), gives("b", Y * 1.00007), gives("c", Y * 0.99993)])
    assert found.verdict == "agree"
    assert found.warnings == ["b and c agree with the reference, but not with each other"]


def test_tf32_widens_the_tolerance(workload):
    assert cross_check(workload, [gives("a", Y), gives("b", Y * 1.001)]).verdict == "mismatch"
    assert cross_check(workload, [gives("a", Y), gives("b", Y * 1.001, precision="TF32")]).verdict == "agree"


def test_expected_outputs_outrank_a_majority(workload):
    found = cross_check(replace(workload, expected=[{"y": Y}]), [gives("a", -Y), gives("b", -Y)])
    assert found.verdict == "mismatch"
    assert found.summary == "a and b differ from expected (they agree with each other)"
    assert found.agrees == {"a": False, "b": False}


def test_expected_outputs_check_one_backend_alone(workload):
    found = cross_check(replace(workload, expected=[{"y": Y}]), [gives("a", Y)])
    assert found.verdict == "agree"
    assert found.agrees == {"a": True}


def test_a_backend_that_is_called_expected_is_still_checked(workload):
    found = cross_check(replace(workload, expected=[{"y": Y}]), [gives("expected", -Y)])
    assert found.summary == "expected differs from expected outputs"


def test_the_others_are_compared_when_the_first_backend_fails(workload):
    found = cross_check(workload, [gives("a", has_finished=False), gives("b", Y), gives("c", Y)])
    assert found.verdict == "incomplete"
    assert found.summary == "no result from a; the others agree"
    assert found.agrees == {}
    assert [*found.outputs] == ["b", "c"]


def test_a_failed_first_backend_hides_no_mismatch(workload):
    found = cross_check(workload, [gives("a", has_finished=False), gives("b", Y), gives("c", -Y)])
    assert found.verdict == "mismatch"
    assert found.summary == "c differs from b"


@pytest.mark.parametrize(("output", "verdict"), [(Y, "incomplete"), (-Y, "mismatch")])
def test_what_came_before_a_failure_still_counts(workload, output, verdict):
    assert cross_check(workload, [gives("a", Y, Y), gives("b", output, has_finished=False)]).verdict == verdict


def test_every_backend_may_fail(workload):
    found = cross_check(workload, [gives("a", has_finished=False), gives("b", has_finished=False)])
    assert found.verdict == "incomplete"
    assert found.summary == "no result from a and b"


def test_one_backend_alone_is_unchecked_but_described(workload):
    found = cross_check(workload, [gives("a", Y, -Y)])
    assert found.verdict == "unchecked"
    assert found.summary == "there is nothing to compare with"
    assert found.pairs == []
    assert found.agrees == {}
    assert found.outputs["a"][0].shape == [4]
    assert len(found.outputs["a"][0].fingerprints) == 2


def test_random_outputs_are_unchecked(workload_of):
    found = cross_check(workload_of(y="RandomNormalLike"), [gives("a", Y), gives("b", -Y)])
    assert found.verdict == "unchecked"
    assert found.summary == "every output is random"
    assert found.agrees == {"a": None, "b": None}
    assert found.warnings == ["output 'y' is random, so its values were not checked"]
    assert found.outputs["b"][0].fingerprints == []


@pytest.mark.parametrize(("output", "verdict"), [(Y, "agree"), (-Y, "mismatch")])
def test_beside_a_random_output_the_others_decide(workload_of, output, verdict):
    first = Candidate("a", [Answer(0, {"y": Y, "noise": Y})])
    second = Candidate("b", [Answer(0, {"y": output, "noise": 7 * Y})])
    assert cross_check(workload_of(y="Neg", noise="RandomNormalLike"), [first, second]).verdict == verdict


@pytest.mark.parametrize(
    ("output", "reason"), [(0 * Y, "constant"), (np.nan * Y, "all NaN"), (Y[:0], "empty")], ids=["0", "NaN", "empty"]
)
def test_agreeing_on_weak_evidence_gives_a_warning(workload, output, reason):
    found = cross_check(workload, [gives("a", output), gives("b", output)])
    assert found.verdict == "agree"
    assert found.warnings == [f"output 'y' is {reason}, so agreeing on it proves little: try other --inputs"]


def test_one_telling_input_set_is_evidence_enough(workload):
    assert cross_check(workload, [gives("a", 0 * Y, Y), gives("b", 0 * Y, Y)]).warnings == []
