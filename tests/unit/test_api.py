import pytest

import lockstep


def test_the_public_names():
    assert lockstep.__all__ == [
        "Report",
        "UsageError",
        "__version__",
        "assert_agree",
        "generate",
        "run",
        "suite",
        "throughput",
    ]
    assert all(getattr(lockstep, name) for name in lockstep.__all__)


def test_resume_needs_a_folder():
    with pytest.raises(lockstep.UsageError, match="resume needs `out`"):
        lockstep.suite("ops", resume=True)
