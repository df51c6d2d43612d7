import pytest

from lockstep._config.compression import Budget, Pruning
from lockstep._workflows.compress.flags import read_flags
from support import holds, read_json


@pytest.mark.parametrize(
    ("text", "budget"),
    [("macs=25%", ("macs", 0.25, True)), ("MACs=0.3", ("macs", 0.3, True)), ("size=4MB", ("size", 4e6, False))],
)
def test_budgets(text, budget):
    assert Pruning().with_options({"budget": text}).budget == Budget(*budget)


def test_flags_give_the_config_that_a_release_stored(release):
    stored = read_json(release / "files/compress/export/config.json")["config"]
    assert holds(read_flags({"--quantize": True, "--skip-conv": ["none"]})[1].as_json(), stored)


def test_pruning_takes_the_budget_and_the_optimizer_takes_numbers_and_lists():
    given = {"--prune": True, "--quantize": True, "--distill": True, "--budget": "macs=25%", "--gym": True}
    _, recipe = read_flags(given | {"--opt-config": ["lr=1e-3", "betas=[0.9,0.99]"], "--skip-conv": ["1,stem", "none"]})
    assert (recipe.prune.budget.amount, recipe.quantize.budget) == (0.25, None)
    assert (recipe.prune.gym, recipe.quantize.gym, recipe.quantize.skip_conv) == (True, True, (1, "stem"))
    assert recipe.distill.opt_config == {"lr": 0.001, "betas": [0.9, 0.99]}
