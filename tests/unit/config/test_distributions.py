import contextlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lockstep._base.errors import UsageError
from lockstep._config.distributions import parse_distributions
from lockstep._data.generate import draw
from unit.strategies import made_of


@given(made_of("x:", "normal(", "choice(", "__import__(", "'os'", "size=", "{}", "1e999", "-1", "**", *"()[],;.*0"))
def test_any_rng_text_is_drawn_from_or_refused(text):
    with contextlib.suppress(UsageError):
        for found in parse_distributions([text]).values():
            assert draw(found, np.random.RandomState(0), (2, 3)).shape == (2, 3)


@given(st.from_regex(r"[\w/:.]+", fullmatch=True), st.floats(-1e9, 1e9), st.floats(0, 1e9), st.integers(0, 99))
def test_rng_draws_what_numpy_would(name, mean, deviation, seed):
    found = parse_distributions([f"{name}:normal({mean!r}, scale={deviation!r}, size={{}})"])[name]
    expected = np.random.RandomState(seed).normal(mean, abs(deviation), 5)
    assert np.array_equal(draw(found, np.random.RandomState(seed), [5]), expected)
