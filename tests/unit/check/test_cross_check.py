"""From the backends' outputs to a case's verdict."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from lockstep._check import cross_check as checking
from lockstep._check.answers import Answer, ExtraRuns
from lockstep._check.cross_check import Candidate
from lockstep._check.layers.findings import LayerFindings, not_checked
from lockstep._check.layers.rule import RIGHT, LayerError
from lockstep._config.specs import CaseSpec
from lockstep._models.sources import Source
from lockstep._render.sentences import add
from lockstep._render.summaries import summary_of
from lockstep._runner.result_checks import missing_results
from lockstep._schema.outputs import Accuracy, LayerCheck, LayerFault
from lockstep._schema.report import Case, Result
from lockstep._schema.verdicts import judge
from lockstep._workload.extra_sets import with_extra_sets
from lockstep._workload.loading import load_workload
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
        return load_workload(CaseSpec.of(path), Source(path), None)

    return load


@pytest.fixture
def workload(workload_of):
    return workload_of(y="Neg")


def cross_check(workload, candidates, extra=None, check_layers=None):
    """Adds the verdict, the exit code and the words that a case would get."""
    found = checking.cross_check(workload, candidates, extra, check_layers)
    results = [Result(label=x.label, backend="", status="ok" if x.has_finished else "error") for x in candidates]
    case = Case(name="", agreement=found.pairs, results=results, diagnostics=[])
    add(case, *found.diagnostics, *missing_results(results, are_named=True))
    outcome = judge(case.diagnostics)
    case.verdict = outcome.verdict
    return SimpleNamespace(**vars(found), **vars(outcome), summary=summary_of(case), warnings=case.warnings)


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
    assert found.summary == "nothing shows that a and b agree, since every output is random"
    assert found.exit_code == 3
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
def test_outputs_that_any_model_could_give_are_no_agreement(workload, output, reason):
    found = cross_check(workload, [gives("a", output), gives("b", output)])
    assert (found.verdict, found.exit_code, found.pairs[0].agrees) == ("unchecked", 3, None)
    assert found.warnings == [f"output 'y' is {reason}, so agreeing on it proves little: try other --inputs"]


def test_one_telling_input_set_is_evidence_enough(workload):
    assert cross_check(workload, [gives("a", 0 * Y, Y), gives("b", 0 * Y, Y)]).warnings == []


def test_the_error_that_is_shown_is_the_worst_of_all_sets(workload):
    ours = [Y * 1.0018, Y * 1.0094, Y * 1.003]
    found = cross_check(workload, [gives("a", Y, Y, Y), gives("b", *ours)])
    assert found.outputs["b"][0].rel_rms == found.pairs[0].rel_rms == pytest.approx(9.4e-3, rel=0.01)
    assert "rel_rms 0.0094" in found.pairs[0].differences[0]
    lenient = replace(workload, spec=workload.spec.updated(tolerances={None: 0.1}))
    assert cross_check(lenient, [gives("a", Y, Y, Y), gives("b", *ours)]).pairs[0].rel_rms == found.pairs[0].rel_rms


def test_a_coarse_reference_hides_no_difference_between_the_others(workload):
    found = cross_check(workload, [gives("a", Y, precision="TF32"), gives("b", Y), gives("c", Y * 1.001)])
    assert (found.verdict, found.exit_code) == ("mismatch", 1)


@pytest.fixture
def with_large(workload):
    return with_extra_sets(workload, lambda *_: None)


@pytest.mark.parametrize("index", [3, 4])
@pytest.mark.parametrize("side", ["a", "b"])
def test_a_result_that_is_finite_on_one_side_only_is_a_mismatch(with_large, index, side):
    sets = {"a": [Y] * 5, "b": [Y] * 5}
    sets[side][index] = Y * np.float32([1, 1, np.inf, 1])
    [difference] = cross_check(with_large, [gives(label, *sets[label]) for label in "ab"]).pairs[0].differences
    assert f"finite on one side only: {side} gives NaN or infinity in 1 of 4 places" in difference


@pytest.mark.parametrize(("engine", "verdict"), [("other", "agree"), ("one", "mismatch")])
def test_where_the_model_itself_overflows_only_one_engine_must_agree_with_itself(with_large, engine, verdict):
    extra = ExtraRuns(noisy=lambda *_: [{"y": Y * np.nan}] * 2)
    candidates = [gives("a", *[Y] * 4, Y * np.nan, engine="one"), gives("b", *[Y] * 5, engine=engine)]
    assert cross_check(with_large, candidates, extra).verdict == verdict


def test_large_values_are_no_evidence_and_may_differ(with_large):
    assert cross_check(with_large, [gives("a", *[Y] * 5), gives("b", *[Y] * 4, -Y)]).verdict == "agree"
    assert cross_check(with_large, [gives(label, *[0 * Y] * 4, Y) for label in "ab"]).verdict == "unchecked"


def layers_are(**findings):
    return lambda label, *_: findings[label]


RIGHT_LAYERS = LayerFindings(LayerCheck(layers=2, checked=2), {"t": RIGHT, "y": RIGHT}, has_scores=True)
NO_LAYERS = not_checked("its copy crashes")


def wrong_layer(rel_rms):
    fault = LayerFault(tensor="t", node="conv", op_type="Conv", nodes=1, input_set=0, rel_rms=rel_rms, excess=9)
    return LayerFindings(LayerCheck(layers=2, checked=2, faults=[fault]), {"t": LayerError(rel_rms, 9), "y": RIGHT})


@pytest.mark.parametrize(
    ("layers", "options", "verdict"),
    [
        (RIGHT_LAYERS, {}, "agree"),
        (wrong_layer(0.1), {}, "mismatch"),
        (NO_LAYERS, {}, "unchecked"),
        (NO_LAYERS, {"tolerances": {None: 1e-3}}, "agree"),
        (NO_LAYERS, {"quick": True}, "agree"),
    ],
)
def test_the_layers_behind_a_saturated_softmax_decide(workload_of, layers, options, verdict):
    workload, one_hot = workload_of(y="Softmax"), np.float32([0, 0, 0, 1])
    workload = replace(workload, spec=workload.spec.updated(**options))
    candidates = [gives("a", one_hot), gives("b", one_hot)]
    assert cross_check(workload, candidates, None, layers_are(a=RIGHT_LAYERS, b=layers)).verdict == verdict


def test_right_layers_never_overrule_the_outputs(workload):
    found = cross_check(workload, [gives("a", Y), gives("b", -Y)], None, layers_are(a=RIGHT_LAYERS, b=RIGHT_LAYERS))
    assert found.verdict == "mismatch"


def test_a_wrong_layer_is_named_although_the_outputs_are_equal(workload):
    layers = layers_are(a=RIGHT_LAYERS, b=wrong_layer(0.1), c=RIGHT_LAYERS)
    found = cross_check(workload, [gives(label, Y) for label in "abc"], None, layers)
    assert (found.summary, found.exit_code) == ("b differs from a and c", 1)
    assert found.pairs[0].differences[0].startswith("node 'conv' (Conv): given its own inputs, b is off by a rel_rms")


@pytest.mark.parametrize(("other", "verdict"), [(0.12, "agree"), (0.5, "mismatch")])
def test_two_that_are_off_alike_from_the_plain_engine_do_not_differ(workload, other, verdict):
    layers = layers_are(a=wrong_layer(0.1), b=wrong_layer(other))
    found = cross_check(workload, [gives("a", Y), gives("b", Y)], None, layers)
    assert found.verdict == verdict
    assert any("no other backend does better there" in text for text in found.warnings) == (verdict == "agree")


@pytest.mark.parametrize(("plain", "verdict"), [(Y, "mismatch"), (-Y, "agree")])
def test_the_plain_engine_judges_layers_only_if_it_gives_the_expected_outputs(workload, plain, verdict):
    extra = ExtraRuns(plain=lambda *_: {"y": plain})
    found = cross_check(replace(workload, expected=[{"y": Y}]), [gives("a", Y)], extra, layers_are(a=wrong_layer(0.1)))
    assert found.verdict == verdict


def noise_of_size(size):
    random = np.random.default_rng(0)
    runs = [{"y": Y * (1 + size * random.uniform(-1, 1, 4)).astype(np.float32)} for _ in range(16)]
    return ExtraRuns(noisy=lambda _model, _inputs, count, _rounding: runs[:count])


@pytest.mark.parametrize(
    ("layers", "quick", "verdict", "warns"),
    [(RIGHT_LAYERS, False, "agree", False), (NO_LAYERS, False, "unchecked", False), (NO_LAYERS, True, "agree", True)],
)
def test_noisy_outputs_prove_nothing_without_the_layers(workload, layers, quick, verdict, warns):
    workload = replace(workload, spec=workload.spec.updated(quick=quick))
    check_layers = None if quick else layers_are(a=RIGHT_LAYERS, b=layers)
    found = cross_check(workload, [gives("a", Y), gives("b", Y * 1.01)], noise_of_size(0.1), check_layers)
    assert (found.verdict, bool(found.warnings)) == (verdict, warns)
    assert ("its copy crashes" in found.summary) == (verdict == "unchecked")


def test_layers_that_fail_on_both_sides_do_not_vouch_for_noisy_outputs(workload):
    layers = layers_are(a=wrong_layer(0.1), b=wrong_layer(0.12))
    found = cross_check(workload, [gives("a", Y), gives("b", Y * 1.01)], noise_of_size(0.1), layers)
    assert (found.verdict, found.exit_code) == ("unchecked", 3)
    assert "node 'conv' fails its check" in found.summary


def test_no_noise_lets_zeros_pass_for_the_expected_outputs(workload):
    layers = layers_are(a=RIGHT_LAYERS, b=RIGHT_LAYERS)
    found = cross_check(
        replace(workload, expected=[{"y": Y}]), [gives("a", Y), gives("b", 0 * Y)], noise_of_size(30), layers
    )
    assert (found.verdict, found.exit_code, found.agrees) == ("unchecked", 3, {"a": True, "b": None})


@pytest.mark.parametrize(("again", "verdict"), [(Y * np.float32(1 + 1e-6), "unchecked"), (Y * 1.1, "mismatch")])
def test_one_backend_alone_must_repeat_its_own_results(workload, again, verdict):
    found = cross_check(workload, [Candidate("a", [Answer(0, {"y": Y}), Answer(0, {"y": again})])])
    assert found.verdict == verdict
    assert ("a gives different results for the same inputs" in found.summary) == (verdict == "mismatch")


@pytest.mark.parametrize(
    ("factor", "top1", "options", "verdict"),
    [
        (1.2, None, {}, "agree"),
        (1.4, None, {}, "mismatch"),
        (1.4, 0.88, {}, "agree"),
        (1.01, 0.8, {}, "mismatch"),
        (1.01, 0.8, {"max_drop": "20"}, "agree"),
        (1.4, None, {"tolerances": {None: 0.5}}, "agree"),
        (1.2, None, {"tolerances": {None: 0.1}}, "mismatch"),
    ],
)
def test_a_lower_precision_is_held_to_the_limit_on_loss(workload, factor, top1, options, verdict):
    workload = replace(workload, spec=workload.spec.updated(quick=True, **options))
    best, own = (Accuracy(samples=100, top1=x) if top1 else None for x in (0.9, top1))
    found = cross_check(
        workload, [gives("a", Y, accuracy=best), gives("b", Y * factor, precision="quantized", accuracy=own)]
    )
    assert found.verdict == verdict
    assert found.losses["b"].rel_rms == pytest.approx(factor - 1, rel=1e-4)
