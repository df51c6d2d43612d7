import stat

from lockstep._runtime.environments.mountable import mountable_environment


def test_an_environment_names_no_index_and_any_user_can_read_it(this_process_cache):
    outside = this_process_cache / "private"
    outside.touch(0o600)

    def fill(folder):
        for name in ("conda-meta", "bin"):
            (folder / name).mkdir(0o700)
        for name, mode in (("conda-meta/a.json", 0o600), ("bin/direct_url.json", 0o600), ("bin/python", 0o700)):
            (folder / name).touch(mode)
        (folder / "data").touch(0o600)
        (folder / "link").symlink_to(outside)

    folder = mountable_environment("engine-0123456789ab", fill)
    modes = {str(path.relative_to(folder)): stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("[!.]*")}
    assert modes == {"bin": 0o755, "bin/python": 0o755, "data": 0o644, "link": 0o600}
