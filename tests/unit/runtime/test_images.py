import tarfile

from lockstep._runtime.environments.images import _for_an_image


def test_an_images_files_do_not_keep_the_hosts_owner():
    member = tarfile.TarInfo("root/file")
    member.uid, member.gid, member.uname = 1_500_000_000, 70_000, "someone"
    assert [getattr(_for_an_image(member), name) for name in ("uid", "gid", "uname")] == [0, 0, ""]
