import fcntl
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from lockstep_common.cache_entries import CacheLock, is_whole, seal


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


@pytest.mark.parametrize("size", [10, 100_000, 10_000_000])
@pytest.mark.parametrize("start", [0, 0.5, 0.999])
def test_an_entry_that_is_zeroed_at_the_same_size_is_not_whole(tmp_path, size, start):
    (tmp_path / "model").write_bytes(b"x" * size)
    seal(tmp_path)
    assert is_whole(tmp_path)
    (tmp_path / "model").write_bytes((b"x" * int(start * size)).ljust(size, b"\0"))
    assert not is_whole(tmp_path)
