import fcntl
from concurrent.futures import ThreadPoolExecutor, wait

from lockstep_common.cache_entries import CacheLock


def test_no_thread_enters_while_another_process_tidies(tmp_path):
    lock = CacheLock()
    with ThreadPoolExecutor(2) as pool, (tmp_path / "in-use").open("ab") as tidying:
        fcntl.flock(tidying, fcntl.LOCK_EX)
        first = pool.submit(lock.enter, tmp_path)
        wait([first], 0.1)
        second = pool.submit(lock.enter, tmp_path)
        entered = wait([first, second], 0.1).done
    lock.leave(lambda: None)
    assert not entered
