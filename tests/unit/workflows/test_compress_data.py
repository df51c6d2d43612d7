import numpy as np

from lockstep._config.specs import CaseSpec
from lockstep._onnx.model import load_model
from lockstep._workflows.compress.data import Dataset
from lockstep._workflows.compress.held_out import HeldOut
from networks import classifier, images


def test_calibration_draws_from_all_of_a_sorted_file(tmp_path):
    sorted_by_class = np.repeat(np.arange(10, dtype=np.float32), 100).reshape(-1, 1, 1, 1) + images(1000, 0) / 100
    spec = CaseSpec.of("", sources=({"image": sorted_by_class},))
    data = Dataset("--calibration-data", spec, load_model(classifier(tmp_path / "m.onnx")), [], None, [])
    drawn = HeldOut([]).spool_others(data.shuffled(64), 64, tmp_path / "rows", "")
    assert drawn.count == 64
    assert len({round(float(row["image"].mean())) for row, _ in drawn}) == 10
