import pytest

from lockstep._schema.measurements import Generation
from lockstep._workflows.compare.generated_text import text_change
from support import result_of


def generated(tokens, prompt="p", ties=()):
    figures = {"first_token_ms": 1, "tokens_per_s": 1, "token_ms": {}}
    return result_of("a", generation=Generation(tokens=tokens, prompt_sha256=prompt, tied_steps=[*ties], **figures))


@pytest.mark.parametrize(
    ("new", "is_reference", "severity"),
    [
        (generated([1, 2, 9]), True, "finding"),
        (generated([9, 2, 3]), False, "finding"),
        (generated([1, 2, 9], ties=[1]), True, "finding"),
        (generated([1, 2, 9], ties=[2]), True, "undecided"),
        (generated([1, 2, 3]), True, "finding"),
        (generated([1, 2, 3]), False, "undecided"),
        (generated([1, 2, 9], prompt=None), True, "finding"),
        (generated([9, 2, 3], prompt=None), True, "undecided"),
    ],
)
def test_only_text_that_changed_for_the_same_prompt_and_at_no_tie_is_a_finding(new, is_reference, severity):
    assert text_change(generated([1, 2, 3]), new, is_reference=is_reference).severity == severity
