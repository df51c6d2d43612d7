import io
import zipfile

import numpy as np
import pytest

from lockstep._base.errors import UsageError
from lockstep._data.input_sets import read_sets
from lockstep._onnx.model import load_model


def test_a_file_that_only_claims_to_be_huge_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    (tmp_path / "x.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    for name in ("x.npy", "x.npz"):
        with pytest.raises(UsageError, match="1000000x1000000 is over the limit"):
            read_sets(tmp_path / name, "--inputs")
    with (tmp_path / "m.onnx").open("wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(UsageError, match="over the limit of 2 GiB for one ONNX file"):
        load_model(tmp_path / "m.onnx")
