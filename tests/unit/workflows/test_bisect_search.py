import pytest

from lockstep._schema.bisection import Bisection
from lockstep._schema.measurements import Ratio
from lockstep._schema.outputs import Pair
from lockstep._schema.report import Case, Result
from lockstep._workflows.bisect.search import Bisector

STATUSES = {"-": "unavailable", "!": "unsupported"}


def search(history, on="outputs", spread=1.01):
    """Release N does what item N says: an output, a time, `-` for not installing or `!` for refusing."""

    def run_pair(old, new, stock):
        values = [history[int(version)] for version in (old, new)]
        results = [
            Result(label=version, backend="", status=STATUSES.get(value, "ok"), packages={"lib": version})
            for version, value in zip((old, new), values, strict=True)
        ]
        if on == "speed":
            ratio = values[1] / values[0]
            verdict = "slower" if ratio / spread > 1.02 else "same" if ratio * spread < 1.05 else "unclear"
            verdict = "faster" if ratio * spread < 0.95 else verdict
            results[1].vs_reference = Ratio(ratio=ratio, low=ratio / spread, high=ratio * spread, verdict=verdict)
        pair = Pair(labels=(old, new), agrees=stock or values[0] == values[1], differences=["it differs"])
        return Case(name="", results=results, agreement=[pair])

    found = Bisection(engine="e", on=on, releases=[*map(str, range(len(history)))])
    Bisector(found, run_pair, "e", quick=()).search(try_stock=on == "outputs")
    return found


@pytest.mark.parametrize("first", range(1, 32))
def test_the_search_is_binary(first):
    found = search("a" * first + "b" * (32 - first))
    assert found.first_changed == str(first)
    assert found.changed_packages == {"lib": (str(first - 1), str(first))}
    assert len(found.steps) <= 7
    assert found.stock_changes is False


@pytest.mark.parametrize(
    ("history", "first", "code", "is_uncertain"),
    [
        ("aa-abb", "4", 1, False),
        ("aa--bb", "4", 1, True),
        ("-abb-", "2", 1, False),
        ("aaa-", None, 3, False),
        ("-a-", None, 3, False),
    ],
)
def test_releases_that_do_not_install_are_stepped_over(history, first, code, is_uncertain):
    found = search(history)
    assert found.first_changed == first
    assert found.exit_code == code
    assert bool(found.warnings) == is_uncertain
    assert {history[int(version)] for version in found.skipped} == {"-"}


def test_speed():
    assert search([1, 1.01, 1, 1.3, 1.29, 1.31], "speed").first_changed == "3"
    assert search([1, 1.01, 1], "speed").exit_code == 0
    unclear = search([1, 1.04], "speed", 1.1)
    assert (unclear.first_changed, unclear.exit_code) == (None, 3)
    assert "raise --max-time" in unclear.summary
    noisy = search([1, 1.02, 1.03, 1.5, 1.5], "speed", 1.1)
    assert noisy.first_changed == "3"
    assert "2 was unclear" in noisy.warnings[0]
    assert "2 was unclear" in noisy.summary


@pytest.mark.parametrize(
    ("history", "warning"),
    [([1, 1, 1.15, 256], "2 is 1.15× slower"), ([1, 1, 0.5, 2], "2 is 2.00× faster"), ([1, 1, 0.9, 0.1], "faster")],
)
def test_a_lesser_or_opposite_change_of_speed_is_not_blamed(history, warning):
    found = search(history, "speed")
    assert found.first_changed == "3"
    [given] = found.warnings
    assert warning in given
    assert "3 is the first release with a large part of the change" in found.summary


def test_a_second_change_of_speed_is_pointed_out():
    twice = search([1, 1, 1.5, 1.5, 3], "speed")
    assert "2 is the first release whose speed changed" in twice.summary
    assert twice.first_changed == "2"
    [warning] = twice.warnings
    assert "--from 2" in warning
    assert not search([1, 1, 1.5, 1.5, 1.52], "speed").warnings


def test_a_change_within_what_counts_as_the_same_is_still_placed():
    assert search([1, 1, 1.033, 1.035, 1.036], "speed", 1.014).first_changed == "2"


def test_a_model_that_never_runs_is_no_clean_result():
    assert search("!!!").exit_code == 3
    assert search("!!a").first_changed == "2"
