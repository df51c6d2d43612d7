import pytest

from lockstep._config.specs import CaseSpec
from lockstep._engines.backends import parse_backends
from lockstep._models.case_files import CaseFiles
from lockstep._schema.report import Case, Report
from lockstep._workflows.suite import resuming
from lockstep._workflows.suite.resuming import case_key, finished_cases, is_reusable, latest_folder
from support import result_of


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
