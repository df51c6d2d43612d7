import shutil

import pytest

from lockstep._config.specs import CaseSpec
from lockstep._engines.backends import parse_backends
from lockstep._engines.discovery import engines_and_tools
from lockstep._models.case_files import CaseFiles
from lockstep._schema.report import Case, Report
from lockstep._workflows.suite import resuming
from lockstep._workflows.suite.resuming import case_key, finished_cases, is_reusable, latest_folder
from lockstep_common.manifest import read_manifest
from support import TESTS, Graph, result_of


def test_a_cases_key_follows_its_files_through_links_and_its_addresses(tmp_path):
    for folder in ("real/suites", "real/photos/cat"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "real" / "suites")
    (tmp_path / "real" / "photos" / "loop").symlink_to(tmp_path / "real" / "photos")
    for name in ("m.mge", "photos/cat/1.png"):
        (tmp_path / "real" / name).write_text("old")

    def key(address="a"):
        backends = parse_backends([f"board=grpc://{address}:1"])
        spec = CaseSpec.of(str(tmp_path / "link/../m.mge"), backends=backends, sources=(tmp_path / "real" / "photos",))
        return case_key(spec, CaseFiles(), [])

    keys = [key(), key(), key("b")]
    (tmp_path / "real" / "m.mge").write_text("new")
    keys.append(key())
    (tmp_path / "real" / "photos" / "cat").rename(tmp_path / "real" / "photos" / "cow")
    assert keys[0] == keys[1]
    assert len({*keys, key()}) == 4


@pytest.mark.parametrize("status", ["ok", "unsupported", "unavailable", "error", "crashed", "timeout"])
def test_only_a_result_or_a_refusal_is_reused(status):
    case = Case(name="", results=[result_of("a"), result_of("b", status=status)])
    assert is_reusable(case) == (status in ("ok", "unsupported"))


@pytest.mark.parametrize(("release", "is_kept"), [(resuming.__version__, True), ("0.2.0", False)])
def test_a_case_is_kept_when_its_name_gains_its_files_but_not_from_another_release(
    tmp_path, monkeypatch, release, is_kept
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("def build(): ...")
    (folder := tmp_path / "lockstep-results" / "1").mkdir(parents=True)
    alone = CaseSpec.of(f"{tmp_path}/net.py:build")
    with monkeypatch.context() as patch:
        patch.setattr(resuming, "__version__", release)
        stored = Case(
            name="build", model=alone.model.source, key=case_key(alone, CaseFiles(), []), results=[result_of("a")]
        )
    (folder / "report.json").write_text(Report(format=1, cases=[stored]).model_dump_json())
    spec = alone.updated(name="net:build")
    keys = {spec.name: case_key(spec, CaseFiles(), [])}
    assert bool(latest_folder([spec], keys)) == is_kept
    assert [case.name for case, _ in finished_cases(folder, keys).values()] == ["net:build"] * is_kept


@pytest.mark.parametrize("name", ["m.onnx", "m.pb", "model"])
def test_a_cases_key_follows_external_data_under_any_name(tmp_path, name):
    g = Graph()
    g.output(g.MatMul(g.input("x", 1, 64), g.weights(64, 64)))
    spec = CaseSpec.of(str(g.save(tmp_path / name, save_as_external_data=True, location="w.bin")))
    before = case_key(spec, CaseFiles(), [])
    (tmp_path / "w.bin").write_bytes(bytes(4 * 64 * 64))
    assert case_key(spec, CaseFiles(), []) != before


def test_a_cases_key_follows_the_code_of_a_plug_in(tmp_path, monkeypatch):
    engine = read_manifest(shutil.copytree(TESTS / "engines" / "planted", tmp_path / "own"), "own")
    monkeypatch.setitem(engines_and_tools(), "own", engine)
    spec = CaseSpec.of("ops:matmul", backends=parse_backends(["own"]))
    before = case_key(spec, CaseFiles(), [])
    (engine.folder / "adapter.py").write_text("")
    assert case_key(spec, CaseFiles(), []) != before


def test_a_case_whose_saved_outputs_are_gone_runs_again(tmp_path):
    stored = Case(name="a", key="k", results=[result_of("a", outputs_file="a.npz")])
    (tmp_path / "report.json").write_text(Report(format=1, cases=[stored]).model_dump_json())
    assert finished_cases(tmp_path, {"a": "k"}) == {}
    (tmp_path / "a.npz").touch()
    assert [*finished_cases(tmp_path, {"a": "k"})] == ["a"]
