import numpy as np
import pytest

from lockstep._check.evidence import why_untelling

ONES = np.ones(5, np.float32)


@pytest.mark.parametrize(
    ("outputs", "reason", "if_expected"),
    [
        ([ONES[:0]], "empty", None),
        ([ONES * np.nan], "all NaN", "all NaN"),
        ([ONES * np.inf, ONES * np.nan], "not finite", None),
        ([ONES * 0], "constant", None),
        ([ONES], "constant", None),
        ([ONES * 0.2, ONES * 0.2], "constant", None),
        ([ONES * 0.76], None, None),
        ([ONES * 0.2, ONES * 0.3], None, None),
        ([ONES * 0, np.arange(5)], None, None),
    ],
)
def test_an_output_is_evidence_unless_other_models_would_give_it_too(outputs, reason, if_expected):
    assert why_untelling(dict(enumerate(outputs))) == reason
    assert why_untelling(dict(enumerate(outputs)), is_expected=True) == if_expected
