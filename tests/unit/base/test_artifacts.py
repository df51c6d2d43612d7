import hashlib

import pytest

from lockstep._base.artifacts import ArtifactFile, hash_ahead


@pytest.mark.parametrize("later", [None, b"other content"])
def test_a_hash_made_ahead_is_of_the_file_as_it_is_now(tmp_path, later):
    (path := tmp_path / "m.onnx").write_bytes(b"first")
    hash_ahead(path)
    if later:
        path.write_bytes(later)
    assert ArtifactFile.of(path).sha256 == hashlib.sha256(later or b"first").hexdigest()
