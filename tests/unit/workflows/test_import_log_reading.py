import pytest

from lockstep._base.errors import UsageError
from lockstep._workflows.import_log.reading import read_board_log


@pytest.mark.parametrize(
    "summary",
    [
        {"unit": "ms", "npu": {"avg": 900, "unit": "us"}},
        {"avg": 900, "time_unit": "us", "power_unit": "W"},
        {"avg_microseconds": 900},
        {"meanSecs": 0.0009},
        {"latency": "900 us", "avg_speed(img/s)": 80, "avg_power_w": 3.2},
    ],
)
def test_a_logs_unit_is_found_wherever_it_is_stated(tmp_path, summary):
    (tmp_path / "log").write_text(f"first run time: 3 ms\n{summary}")
    assert read_board_log(tmp_path / "log", None, "board").latency_ms.median == pytest.approx(0.9)


@pytest.mark.parametrize(
    "ending",
    [
        "{'avg': 1.5, 'loss': nan, 'peak': -inf}",
        "{'avg': np.float64(1.5), 'ok': np.True_, 'sizes': array([1, 2], dtype=int32), 'loss': np.float32(nan)}",
        "{'avg': tensor(1.5, grad_fn=<MeanBackward0>)}",
        "OrderedDict([('avg', 1.5)])",
        "defaultdict(<class 'list'>, {'avg': [1.0, 1.5, 2.0]})",
        '{"avg": 1.5, "ok": true, "loss": NaN}',
        "{'avg': 1.5}\nroot@board:~# ",
        "{'avg': 1.5}\n➜  ~\n┌──(me㉿box)-[~]\n└─$ ",
        "{'avg': 1.5}root@board:/opt/app$ exit\nlogout\n",
        "{'avg': 1.5,\n 'layers': [\n {'n': 2}]}\n[root@board ~]# \n(venv) pi@pi:~ $",
    ],
)
def test_a_summary_is_read_as_python_and_a_console_print_it(tmp_path, ending):
    (tmp_path / "log").write_text(f"first run time: 3 ms\n{ending}")
    assert read_board_log(tmp_path / "log", None, "board").latency_ms.median == 1.5


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("{'avg': nan}", "avg is nan"),
        ("{'runs': [\n {'avg': 9},\n {'av", "is truncated"),
        ("{'runs': [\n {'avg': 9}],\n 'unit': '%", "is truncated"),
        ("{'avg': 1.5}\nSegmentation fault", "does not end with"),
    ],
)
def test_a_summary_that_is_cut_short_or_has_no_latency_is_refused(tmp_path, ending, message):
    (tmp_path / "log").write_text(f"first run time: 3 ms\n{ending}")
    with pytest.raises(UsageError, match=message):
        read_board_log(tmp_path / "log", None, "board")
