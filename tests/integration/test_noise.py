import subprocess
import sys


def test_a_busy_machine_still_gives_numbers_and_says_why_they_are_noisy(lockstep, launcher, dense):
    spin = "import os\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as load:
        try:
            outcome = lockstep.run(dense, "faulty:sleep-ms=20", iterations=50, launcher=launcher)
        finally:
            load.kill()
    assert outcome.code == 0
    assert outcome.case["results"][0]["latency_ms"]["median"] >= 20
    assert "other load took" in outcome.text
