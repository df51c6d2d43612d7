import json
import shutil
import tarfile
from pathlib import Path

import pytest

from lockstep._base.errors import UsageError
from lockstep._config.specs import CaseSpec
from lockstep._models.exports import opened
from support import SAMPLES


@pytest.mark.parametrize("member", ["../outside", "/outside", "link"])
def test_an_archive_cannot_write_outside_its_folder(tmp_path, monkeypatch, member):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as packed:
        entry = tarfile.TarInfo(member)
        entry.type, entry.linkname = (tarfile.SYMTYPE, "..") if member == "link" else (tarfile.REGTYPE, "")
        packed.addfile(entry)
    with pytest.raises(UsageError, match="cannot be unpacked"):
        opened(CaseSpec.of(str(tmp_path / "a.tar.gz")))
    assert not [*(tmp_path / "cache" / "models").iterdir()]


def test_exports_that_are_repacked_truncated_or_newer(tmp_path):
    shutil.copytree(SAMPLES / "export-1", folder := tmp_path / "export")
    for kind in ("zip", "gztar"):
        archive = Path(shutil.make_archive(str(tmp_path / "by-hand"), kind, tmp_path, "export"))
        assert opened(CaseSpec.of(str(archive))).check.expected.name == "outputs.npz"
        archive.write_bytes(archive.read_bytes()[:-200])
    with pytest.raises(UsageError, match="is truncated"):
        opened(CaseSpec.of(str(archive)))
    (folder / "config.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(UsageError, match="has format 2, and this Lockstep reads 1"):
        opened(CaseSpec.of(str(folder)))
