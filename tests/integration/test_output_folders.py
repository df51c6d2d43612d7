"""Lockstep replaces or removes only what it wrote itself, and only once the new result is whole."""

import contextlib
import shutil
import signal

import pytest

from stored_files import RELEASED, contents
from support import CASES, SAMPLES, read_json


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("run MODEL -b onnxruntime --out out", "out/report.html"),
        ("run MODEL -b onnxruntime --out out", "out/report.json"),
        ("run MODEL -b onnxruntime --launcher local --export out", "out/onnxruntime/run.py"),
        ("locate MODEL -b onnxruntime -b tvm --out out", "out/repro/repro.py"),
        ("locate MODEL -b onnxruntime -b tvm --out out", "out/locate.json"),
        ("compress MODEL --quantize --out out", "out/export/config.json"),
        ("compress MODEL --quantize --export mine.zip", "mine.zip"),
        ("conformance --op Relu --out out", "out/conformance.md"),
        (f"import-log {SAMPLES / 'board.log'} --out out", "out/report.json"),
        (f"report {SAMPLES / 'report-1.json'} --format html --out out", "out/report.html"),
        (f"report {SAMPLES / 'report-1.json'} --out README.md", "README.md"),
        (f"records {SAMPLES / 'records-1.jsonl'} --best notes.txt", "notes.txt"),
    ],
)
def test_every_command_refuses_to_replace_a_users_file(lockstep, dense, tmp_path, command, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = contents(tmp_path)
    outcome = lockstep(*command.replace("MODEL", str(dense)).split())
    assert outcome.code == 2, outcome
    assert "move it" in outcome.text, outcome
    assert contents(tmp_path) == before, outcome


def test_what_the_release_wrote_is_replaced_and_what_was_added_to_it_stays(lockstep, tmp_path):
    shutil.copytree(RELEASED / "locate", tmp_path / "out")
    added = {"repro/outputs-mine.npz": b"mine", "repro/megengine/notes.txt": b"mine"}
    for name, data in added.items():
        (tmp_path / "out" / name).write_bytes(data)
    outcome = lockstep.run(CASES / "pad-wrap" / "model.onnx", "onnxruntime", "onnxruntime", command="locate")
    assert outcome.code == 0, outcome
    assert {name: data for name, data in contents(outcome.folder).items() if name.startswith("repro/")} == added


def test_a_form_written_into_a_runs_folder_is_still_lockstep_s(lockstep):
    for _ in range(2):
        assert lockstep("import-log", SAMPLES / "board.log", "--out", "out").code == 0
        assert lockstep("report", SAMPLES / "report-1.json", "--out", "out/report.html").code == 0
    assert lockstep("report", SAMPLES / "report-1.json", "--format", "html", "--out", "out/report.json").code == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_ends_early_leaves_the_earlier_report(lockstep, dense, number):
    earlier = lockstep.run(dense, "onnxruntime", flags=["--save-outputs"])
    before = contents(earlier.folder)
    process = lockstep.start("run", dense, "-b", "faulty:fault=hang", "--launcher", "local", "--out", "out")
    next(line for line in process.stderr if line.startswith("Running"))
    process.send_signal(number)
    outcome = lockstep.finish(process)
    assert contents(earlier.folder).items() >= before.items()
    if number == signal.SIGINT:
        assert read_json(earlier.folder / "unfinished" / "report.json")["error"] == "interrupted"
        assert "this run's is in out/unfinished" in outcome.text
    assert contents(lockstep.run(dense, "onnxruntime", flags=["--save-outputs"]).folder).keys() == before.keys()


@pytest.mark.parametrize("room_kb", [4, 12, 24])
def test_a_disk_with_room_for_only_a_part_keeps_the_earlier_result(lockstep, dense, small_disk, room_kb):
    before = contents(lockstep.run(dense, "onnxruntime", out=small_disk).folder)
    (small_disk / "room").write_bytes(bytes(room_kb << 10))
    with contextlib.suppress(OSError):
        (small_disk / "filler").write_bytes(bytes(1 << 20))
    (small_disk / "room").unlink()
    outcome = lockstep.run(dense, "onnxruntime", "faulty", out=small_disk)
    (small_disk / "filler").unlink()
    assert outcome.code == 2, outcome
    assert "No space left" in outcome.text, outcome
    assert contents(small_disk).items() >= before.items()


def test_a_result_that_cannot_take_its_place_is_kept_beside_it(lockstep, dense, tmp_path):
    (mine := tmp_path / "out" / "outputs" / "1-1-onnxruntime.npz").parent.mkdir(parents=True)
    mine.write_text("mine")
    outcome = lockstep.run(dense, "onnxruntime", flags=["--save-outputs"])
    assert outcome.code == 2
    assert mine.read_text() == "mine"
    assert read_json(tmp_path / outcome.text.split()[-1] / "report.json")["cases"][0]["results"][0]["status"] == "ok"
