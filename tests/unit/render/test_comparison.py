import pytest
from rich.console import Console

from lockstep._render.comparison import show_comparison
from lockstep._schema.comparison import Comparison, Entry
from unit.render.cases import ratio_of


@pytest.fixture
def text():
    speed = ratio_of(0.5, 1.1, assumed=True)
    entries = [Entry(case=name, label="e", speed=speed, unclear=["it drifts"], notes=[f"of {name}"]) for name in "xy"]
    with (console := Console(width=80)).capture() as printed:
        show_comparison(Comparison(verdict="unclear", exit_code=0, entries=entries), console)
    return printed.get()


def test_a_speed_reads_forwards(text):
    assert "2.0× faster (1.8–2.2)" in text


@pytest.mark.parametrize("words", ["it drifts", "e: it drifts (in all cases)", "e: of x"])
def test_each_remark_is_said_once(text, words):
    assert text.count(words) == 1
