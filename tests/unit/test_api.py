import lockstep


def test_the_public_names():
    assert lockstep.__all__ == ["Report", "UsageError", "__version__", "assert_agree", "run", "suite"]
    assert all(getattr(lockstep, name) for name in lockstep.__all__)
