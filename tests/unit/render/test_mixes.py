from lockstep._render.mixes import change_of_winner, setting
from lockstep._schema.measurements import MixSpec, ServedMix
from unit.render.cases import case_of

SIZES = [8, 16, 32, 64, 128, 256]


def mixed(**times):
    case = case_of(dict.fromkeys(times, 1), mix=MixSpec(dimensions=["seq"], sizes=SIZES, total=1000, sha256=""))
    for result in case.results:
        result.mix = ServedMix(request_ms=[*map(times[result.label], SIZES)])
    return case


def test_the_winner_changes_where_the_curves_cross():
    case = mixed(light=lambda size: size, heavy=lambda size: 25 + size / 2)
    expected = "By seq, light is the fastest on the smallest requests, then heavy from about 50."
    assert change_of_winner(case, ["light", "heavy"]) == expected
    assert setting(case.mix) == "6 of 1,000 requests, seq 8..256"


def test_a_small_lead_or_a_backend_that_differs_wins_nothing():
    case = mixed(a=lambda size: size, b=lambda size: 1.02 * size, wrong=lambda size: size / 2)
    assert change_of_winner(case, ["a", "b"]) == ""
