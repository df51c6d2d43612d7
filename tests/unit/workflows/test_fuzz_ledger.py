import math

import pytest

from lockstep._base.errors import UsageError
from lockstep._render.fuzzing import bug_report
from lockstep._render.html import fuzzing_page
from lockstep._schema.fuzzing import Cause, KnownCause
from lockstep._workflows.fuzz.explorer import Discovery, GraphResult
from lockstep._workflows.fuzz.ledger import Ledger
from lockstep._workflows.fuzz.stored import read_fuzzing, read_known
from support import SAMPLES, holds, read_json


def cause(operator, *conditions, kind="wrong", symptom="values"):
    return Cause(backends=["new"], kind=kind, symptom=symptom, operators=[operator], conditions=[*conditions])


def groups(*causes, known=()):
    found = read_fuzzing(SAMPLES / "fuzz-1.json")
    template, found.findings = found.findings[0], []
    found.known = [KnownCause(cause=one) for one in known]
    ledger = Ledger(found, math.inf, math.inf)
    ledger.start([])
    for number, one in enumerate(causes):
        finding = template.model_copy(update={"id": str(number), "causes": [one], "graphs": 1})
        ledger.record(GraphResult(ledger.take(), discoveries=[Discovery(finding, {})]))
    return [(one.causes, one.graphs) for one in found.findings]


def test_a_fault_under_fewer_conditions_covers_the_others_in_either_order():
    narrow, wide, other = cause("Conv", "dilations", "pads"), cause("Conv", "dilations"), cause("Conv", "group")
    assert groups(narrow, wide, other) == groups(wide, narrow, other) == [([wide], 2), ([other], 1)]


def test_one_trigger_in_one_family_of_operators_is_one_finding():
    total, largest, pad = (cause(name, "a negative axis") for name in ("ReduceSum", "ReduceMax", "Pad"))
    assert groups(total, largest, pad) == [([total, largest], 2), ([pad], 1)]
    assert len(groups(cause("ReduceSum"), cause("ReduceMax"))) == 2


def test_a_known_refusal_does_not_excuse_that_of_another_operator():
    det, erf = (cause(name, kind="refusal", symptom=f"there is no kernel for {name}") for name in ("Det", "Erf"))
    assert groups(det, erf) == [([det, erf], 2)]
    assert groups(det, erf, known=[det]) == [([erf], 1)]


@pytest.mark.parametrize("kind", ["wrong", "crash", "refusal"])
def test_a_known_cause_excuses_neither_a_related_operator_nor_fewer_conditions(kind):
    known, related, wider = (
        cause("Erf", "a scalar", kind=kind),
        cause("Exp", "a scalar", kind=kind),
        cause("Erf", kind=kind),
    )
    assert groups(related, known=[known]) == [([related], 1)]
    assert groups(wider, known=[known]) == [([wider], 1)]


def test_a_regression_is_never_merged_into_a_fault_that_the_first_backend_has_too():
    shared = cause("ReduceSum", "a negative axis")
    for other in (cause("ReduceMax", "a negative axis"), cause("ReduceSum", "a negative axis", "keepdims")):
        regression = other.model_copy(update={"is_regression": True})
        assert len(groups(shared, regression)) == len(groups(regression, shared)) == 2


def test_a_resumed_search_takes_its_pending_graphs_first():
    found = read_fuzzing(SAMPLES / "fuzz-1.json").model_copy(update={"next_graph": 8, "pending": [3, 7]})
    ledger = Ledger(found, math.inf, 9)
    assert [ledger.take() for _ in range(4)] == [3, 7, 8, None]
    out_of_time = Ledger(found.model_copy(update={"seconds": 5, "pending": [3]}), 1, 99)
    assert [out_of_time.take() for _ in range(2)] == [3, None]


def test_the_first_formats_still_open():
    assert holds(read_fuzzing(SAMPLES / "fuzz-1.json").model_dump(mode="json"), read_json(SAMPLES / "fuzz-1.json"))
    assert [one.model_dump() for one in read_known(SAMPLES / "known-1.json")] == read_json(SAMPLES / "known-1.json")[
        "known"
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not JSON"),
        ('{"format": 2}', "upgrade Lockstep"),
        ('{"known": [{}]}', "known.0.backends"),
        ("[]", "does not hold"),
    ],
)
def test_a_bad_file_of_known_findings_names_its_fault(tmp_path, text, message):
    (tmp_path / "known.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_known(tmp_path / "known.json")


def test_an_engines_message_stays_text():
    found = read_fuzzing(SAMPLES / "fuzz-1.json")
    found.findings[0].message = "<script>x</script>\n```\n# heading"
    assert "<script>" not in fuzzing_page(found)
    assert "````\n<script>x</script>\n```\n# heading\n````" in bug_report(found, found.findings[0])
