import subprocess
import sys

import pytest

from lockstep_common.topology import cpuset

SCRIPT = """
import hashlib, os, threading, time
from concurrent.futures import ThreadPoolExecutor
from lockstep_services.worker.process_setup import spread_threads

cpus = sorted(os.sched_getaffinity(0))[:2]
os.sched_setaffinity(0, cpus[:1])
pool = ThreadPoolExecutor(1)
helper = pool.submit(threading.get_native_id).result()
for _ in range(3):
    threading.Thread(target=time.sleep, args=[60], daemon=True).start()

def run():
    half = pool.submit(hashlib.sha256, bytes(1 << 20))
    hashlib.sha256(bytes(1 << 20))
    half.result()

spread_threads(run, cpus)
assert sorted(cpu for thread in (0, helper) for cpu in os.sched_getaffinity(thread)) == cpus
"""


@pytest.mark.skipif(len(cpuset()) < 2, reason="it needs two CPUs")
def test_the_busy_threads_get_a_cpu_each_whatever_idle_ones_there_are():
    assert subprocess.run([sys.executable, "-c", SCRIPT], check=False).returncode == 0
