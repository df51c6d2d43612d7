import pytest

from lockstep._workflows.compress.recipe import Pruning


@pytest.mark.parametrize(
    ("text", "budget"),
    [("macs=25%", ("macs", 0.25, True)), ("MACs=0.3", ("macs", 0.3, True)), ("size=4MB", ("size", 4e6, False))],
)
def test_budgets(text, budget):
    assert tuple(Pruning(budget=text).budget.model_dump().values()) == budget
