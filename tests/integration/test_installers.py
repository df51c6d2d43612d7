import sys

from lockstep._runtime.environments.indexes import _run_installer
from lockstep._runtime.environments.parallel import in_background
from support import wait_for


def test_cancelling_kills_an_installer(this_process_cache):
    started, finished = this_process_cache / "started", []
    command = [sys.executable, "-c", "import sys, time; open(sys.stdin.read(), 'w'); time.sleep(600)"]
    with in_background([lambda: finished.append(_run_installer(command, "wait", str(started)))]) as cancel:
        wait_for(started.exists, seconds=60)
        cancel()
    assert finished == []
