import pytest

from lockstep._workflows.compress.float_layers import fewest_that_suffice


@pytest.mark.parametrize("needed", [0, 1, 2, 3, 7, 33, 52, 53])
def test_the_fewest_layers_are_found_in_a_few_tries(needed):
    tries = []
    found = fewest_that_suffice(lambda count: tries.append(count) or count >= needed, 52)
    assert (found, len(tries) <= 13) == (needed if needed <= 52 else None, True)
