"""Lockstep replaces or removes only what it wrote itself, and only once the new result is whole."""

import contextlib
import shutil
import signal
from pathlib import Path

import pytest

from lockstep._base.errors import UsageError
from lockstep._output.folders import RECORD, Staging, check_part, publishing
from lockstep._output.recognising import unrecorded_files
from support import CASES, SAMPLES, read_json

RELEASED = Path(__file__).parent / "released" / "127eb89" / "files"


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file() and x.name != RECORD}


def publish(folder, **files):
    with publishing(folder, is_whole_folder=True) as staging:
        for name, text in files.items():
            staging.write(name, text)


def test_earlier_files_go_unless_the_user_has_added_or_changed_them(tmp_path):
    publish(tmp_path, replaced="1", stale="1", edited="1")
    for name in ("edited", "added"):
        (tmp_path / name).write_text("mine")
    publish(tmp_path, replaced="2")
    assert contents(tmp_path) == {"replaced": b"2", "edited": b"mine", "added": b"mine"}


@pytest.mark.parametrize(("name", "message"), [("edited", "has changed since"), ("added", "did not write it")])
def test_a_result_that_would_replace_the_users_file_changes_nothing(tmp_path, name, message):
    publish(tmp_path, other="1", edited="1")
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=message):
        publish(tmp_path, other="2", **{name: "2"})
    assert contents(tmp_path) == before


def test_a_publication_that_was_cut_short_can_be_replaced(tmp_path, monkeypatch):
    def move_one(source, target):
        source.replace(target)
        raise KeyboardInterrupt

    publish(tmp_path, a="1", b="1")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", move_one)
        publish(tmp_path, a="2", b="2")
    publish(tmp_path, a="3", b="3")
    assert contents(tmp_path) == {"a": b"3", "b": b"3"}


def test_only_the_staging_folders_of_dead_runs_are_removed(tmp_path):
    dead, alive = Staging(tmp_path), Staging(tmp_path)
    dead.close(keep=True)
    publish(tmp_path, a="1")
    assert (dead.path.exists(), alive.path.exists()) == (False, True)
    alive.close()


def test_a_record_of_format_1_opens(tmp_path):
    shutil.copyfile(SAMPLES / "files-record-1.json", tmp_path / RECORD)
    (tmp_path / "a").write_text("1")
    publish(tmp_path, b="2")
    assert contents(tmp_path) == {"b": b"2"}


@pytest.mark.parametrize(
    "name",
    ["run", "bisect", "locate", "compress", "conformance", *(f"export/{x.name}" for x in RELEASED.glob("export/*"))],
)
def test_in_a_folder_without_a_record_exactly_lockstep_s_files_are_recognised(tmp_path, name):
    folder = shutil.copytree(RELEASED / name, tmp_path / "out")
    written = {folder / path for path in contents(folder)}
    for inner in [folder, *folder.rglob("*/")]:
        for added in ("notes.txt", "outputs-mine.npz", "mine.py"):
            (inner / added).write_text("mine")
    assert unrecorded_files(folder, ()) == written


def test_a_released_export_whose_script_was_edited_is_refused(tmp_path):
    folder = shutil.copytree(RELEASED / "export" / "onnxruntime", tmp_path / "export")
    check_part(folder, "", "export", "run.py")
    (folder / "run.py").write_text((folder / "run.py").read_text() + "print('mine')\n")
    with pytest.raises(UsageError, match="is no earlier export"):
        check_part(folder, "", "export", "run.py")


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
    assert (outcome.code, "move it" in outcome.text, contents(tmp_path)) == (2, True, before), outcome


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


def test_an_export_does_not_take_the_place_of_another_kind_of_result(tmp_path):
    folder = shutil.copytree(RELEASED / "locate", tmp_path / "out")
    with pytest.raises(UsageError, match="is no earlier export"):
        check_part(folder, "", "export", "run.py")
    before = contents(folder)
    publish(folder, a="1")
    assert contents(folder) == {**before, "a": b"1"}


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
    assert (outcome.code, "No space left" in outcome.text) == (2, True), outcome
    assert contents(small_disk).items() >= before.items()


def test_a_result_that_cannot_take_its_place_is_kept_beside_it(lockstep, dense, tmp_path):
    (mine := tmp_path / "out" / "outputs" / "1-1-onnxruntime.npz").parent.mkdir(parents=True)
    mine.write_text("mine")
    outcome = lockstep.run(dense, "onnxruntime", flags=["--save-outputs"])
    assert (outcome.code, mine.read_text()) == (2, "mine")
    assert read_json(tmp_path / outcome.text.split()[-1] / "report.json")["cases"][0]["results"][0]["status"] == "ok"
