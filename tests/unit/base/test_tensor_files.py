import numpy as np

from lockstep._base.tensor_files import write_npz


def test_any_name_can_be_saved(tmp_path):
    write_npz(tmp_path / "o.npz", {"file": np.ones(2), "/a/b:0": np.zeros(1)})
    assert np.load(tmp_path / "o.npz").files == ["file", "/a/b:0"]
