import numpy as np
import pytest

from lockstep._check.fingerprint import outputs_in, take_fingerprint
from lockstep._schema.outputs import Fingerprint


def difference(new, old, unordered=False):
    stored = (take_fingerprint(x, unordered=unordered).model_dump_json() for x in (new, old))
    return outputs_in(*map(Fingerprint.model_validate_json, stored), old.dtype.name).compared(1e-4).difference


def values(size, seed=0):
    return np.random.default_rng(seed).standard_normal((4, size // 4), np.float32)


def with_one(array, value):
    changed = array.copy()
    changed[1, 7] = value
    return changed


@pytest.mark.parametrize("size", [40, 200_000])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x[::-1],
        lambda x: -x,
        lambda x: x * np.float32(1.001),
        lambda x: x.reshape(2, -1),
        lambda x: with_one(x, x[1, 7] + 1),
        lambda x: with_one(x, np.nan),
        lambda x: with_one(x, -np.inf),
    ],
)
def test_a_change_anywhere_shows(size, spoil):
    assert difference(spoil(values(size)), values(size))


@pytest.mark.parametrize("seed", range(30))
def test_errors_just_inside_the_tolerance_do_not(seed):
    old = with_one(values(8000, seed), np.nan)
    assert difference(old + np.float32(9e-5) * values(8000, seed + 100), old) is None


def test_erased_scores_beside_coordinates_show():
    old = np.float32(np.random.default_rng(0).uniform(0.5, 1, (84, 500)) * ([[300]] * 4 + [[0.003]] * 80))
    assert "far off for their channel" in difference(np.where(old < 1, 0, old), old)


def test_integers_and_zeros():
    old = np.arange(8000).reshape(4, -1)
    assert difference(with_one(old, 0), old)
    assert difference(values(8000), 0 * values(8000))
    assert difference(-np.zeros(8000, np.float32), np.zeros(8000, np.float32)) is None


def test_unordered_outputs_may_be_reordered():
    assert difference(values(8000)[::-1], values(8000), unordered=True) is None
    assert difference(values(8000)[:, ::-1], values(8000), unordered=True)


def test_the_stored_form_never_changes():
    found = take_fingerprint(np.arange(2000, dtype=np.float32), unordered=False)
    assert found.sample[:16] == "AOC/RACA1EQA4NFE"
    assert found.sketch[:3] == [-13378.0, -5889.0, -9852.0]
