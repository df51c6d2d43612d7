import os

import numpy as np

from lockstep._base.cache import build_once, release_cache, staging_root
from lockstep_common.cache_entries import CacheLock


def test_the_last_run_to_leave_removes_what_was_used_the_longest_ago(this_process_cache, monkeypatch):
    def use(name):
        folder = build_once(
            this_process_cache / "models" / f"{name}-{12 * '0'}", lambda f: (f / "x").write_bytes(np.zeros(400, "u1"))
        )
        os.utime(folder, (len(clock), len(clock)))
        clock.append(name)
        release_cache()
        return sorted(path.name[0] for path in (this_process_cache / "models").glob("*0"))

    clock, other_run = [], CacheLock()
    (own := this_process_cache / "models" / "the user's own").mkdir(parents=True)
    monkeypatch.setenv("LOCKSTEP_CACHE_GB", "1e-6")
    assert [use(name) for name in "abac"][-1] == ["a", "c"]
    other_run.enter(this_process_cache / "locks")
    assert use("d") == ["a", "c", "d"]
    other_run.leave(lambda: None)
    assert use("e") == ["d", "e"]
    assert own.exists()


def test_a_cache_that_is_not_held_is_not_tidied(this_process_cache, monkeypatch):
    staging_root()
    in_use = this_process_cache / "other" / "staging" / "lockstep-in-use"
    in_use.mkdir(parents=True)
    monkeypatch.setenv("LOCKSTEP_CACHE", str(this_process_cache / "other"))
    release_cache()
    assert in_use.exists()
