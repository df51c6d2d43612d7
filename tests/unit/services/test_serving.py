import numpy as np

from lockstep_services.worker.request_queue import RequestQueue
from lockstep_services.worker.serving import OutputSample


def test_instances_take_each_request_once_and_batch_only_those_that_have_arrived(tmp_path):
    arrivals = [-5, -4, -3, 20, 1e9]
    with RequestQueue(tmp_path / "queue", arrivals) as one, RequestQueue(tmp_path / "queue", arrivals) as other:
        one.start_with(1)
        assert [one.take(2), other.take(1), one.take(4)] == [[0, 1], [2], [3]]
        assert other.now_ms() >= 20


def test_a_rare_wrong_output_is_kept_among_many_that_only_round_otherwise():
    sample, random = OutputSample(), np.random.default_rng(0)
    for call in range(200):
        sample.add(0, {"y": np.full(4, np.nan) if call == 77 else 1 + random.normal(0, 1e-7, 4)})
    assert [np.isnan(outputs["y"]).all() for _, outputs in sample.take_new()] == [False, True]
    assert sample.take_new() == []
