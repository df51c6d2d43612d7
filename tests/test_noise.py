import subprocess
import sys

import pytest

from lockstep._schema.report import Host
from lockstep._stats.noise import noise_warnings
from support import result_of


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, []),
        ({"other_load": 0.6}, ["other load took 0.6 CPUs"]),
        ({"stolen_load": 0.4}, ["hypervisor"]),
        ({"threads": 2, "host": Host(cpu_quota=2, cpuset=[0, 1, 2, 3])}, ["CPU quota of 2"]),
        ({"threads": 2, "host": Host(cpu_quota=3, cpuset=[0, 1, 2, 3])}, []),
        ({"rounds": 8}, ["too few samples for p99"]),
    ],
)
def test_warnings_name_their_cause(fields, words):
    warnings = noise_warnings([result_of("e", **fields)])
    assert all(word in warning for word, warning in zip(words, warnings, strict=True))


def test_drift_without_a_known_cause():
    result = result_of("e", 10)
    result.rounds += result_of("e", 15).rounds
    assert "between rounds" in noise_warnings([result])[0]


def test_a_busy_machine_still_gives_numbers_and_says_why_they_are_noisy(lockstep, launcher, dense):
    spin = "import os\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as load:
        try:
            outcome = lockstep.run(dense, "faulty:sleep-ms=20", iterations=50, launcher=launcher)
        finally:
            load.kill()
    assert (outcome.code, outcome.case["results"][0]["latency_ms"]["median"] >= 20) == (0, True)
    assert "other load took" in outcome.text
