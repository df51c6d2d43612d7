import shutil

import pytest

from lockstep._base.errors import UsageError
from lockstep._output.folders import RECORD, Staging, check_part, publishing
from lockstep._output.recognising import unrecorded_files
from stored_files import RELEASED, contents
from support import SAMPLES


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
    assert not dead.path.exists()
    assert alive.path.exists()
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


def test_an_export_does_not_take_the_place_of_another_kind_of_result(tmp_path):
    folder = shutil.copytree(RELEASED / "locate", tmp_path / "out")
    with pytest.raises(UsageError, match="is no earlier export"):
        check_part(folder, "", "export", "run.py")
    before = contents(folder)
    publish(folder, a="1")
    assert contents(folder) == {**before, "a": b"1"}
