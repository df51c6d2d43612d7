import threading

import pytest

from lockstep._runtime.environments.parallel import in_background


def test_builds_run_at_once_and_have_all_ended_after_the_block():
    meeting, ended = threading.Barrier(3, timeout=30), []
    with in_background([lambda: ended.append(meeting.wait())] * 2):
        meeting.wait()
    assert len(ended) == 2


def test_a_builds_error_is_raised():
    with pytest.raises(ZeroDivisionError), in_background([lambda: None, lambda: 1 / 0]):
        pass
