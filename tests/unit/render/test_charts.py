import pytest

from lockstep._render.charts import LogAxis, scalings
from lockstep._render.html import to_html
from lockstep._schema.outputs import TensorSpec
from lockstep._schema.report import Case, Report
from support import result_of


def test_sweeps_become_scaling_charts():
    cases = [
        Case(
            name=f"m batch={batch} threads={threads}",
            batch_size=batch,
            inputs=[TensorSpec(name="x", shape=[batch, 8], dtype="float32")],
            results=[result_of("e", 10 * batch / threads, threads=threads)],
        )
        for batch, threads in ((1, 1), (8, 1), (8, 2))
    ]
    report = Report(format=1, cases=cases)
    by_batch, by_threads = scalings(report)
    assert by_batch.title == "m threads=1"
    assert by_batch.steps == [1, 8]
    assert by_threads.title == "m batch=8"
    assert [value for _, value in by_threads.lines["e"]] == pytest.approx([100, 200], rel=0.01)
    assert to_html(report).count('class="scaling"') == 2


@pytest.mark.parametrize("ends", [(0.91, 1.1), (36, 44), (0.004, 900), (1, 1), (1.3, 4.5)])
def test_every_axis_has_ticks(ends):
    assert 2 <= len(LogAxis.around(ends).ticks()) <= 6
