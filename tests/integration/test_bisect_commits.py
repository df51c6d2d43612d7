import pytest

from engine_repository import GREEDY, SLOW_TO_LOAD, WRONG, build_command, git, make_repository
from support import read_json


def bisect(lockstep, model, first, last, *flags, build=None, env=None):
    build = build or build_command(lockstep.folder / "built.log")
    where = ["--repo", "engine", "--build", build, "--from", first, "--to", last]
    return lockstep("bisect", model, "-b", "reference", *where, "--launcher", "local", "--out", "out", *flags, env=env)


def test_it_names_the_commit_among_thirty_and_builds_each_once(lockstep, dense, tmp_path):
    commits = make_repository(tmp_path / "engine", 30, {19: WRONG}, broken={14})
    (tmp_path / "engine/adapter.py").write_text("my unsaved work")
    found = bisect(lockstep, dense, commits[0], "main", "--quick")
    result = read_json(found.folder / "bisect.json")
    assert found.code == 1, found
    assert commits[19].startswith(result["first_changed"])
    assert commits[18].startswith(result["last_unchanged"])
    assert "(Change 19) is the first commit whose outputs changed" in found.text
    assert [*result["skipped"]] == [commits[14][:10]]
    assert "SyntaxError" in result["skipped"][commits[14][:10]]
    assert (tmp_path / "engine/adapter.py").read_text() == "my unsaved work"
    assert git(tmp_path / "engine", "status", "--short") == " M adapter.py\n"
    built = (tmp_path / "built.log").read_text().split()
    assert len(built) == len({*built}) <= 8

    again = bisect(lockstep, dense, commits[0], "main", "--quick", "--resume")
    assert (again.code, read_json(again.folder / "bisect.json")) == (1, result), again
    assert "Running" not in again.text
    assert (tmp_path / "built.log").read_text().split() == built


@pytest.mark.parametrize(("subject", "planted"), [("memory", 1), ("load", 2)])
def test_it_searches_on_memory_and_on_load_time(lockstep, dense, tmp_path, subject, planted):
    commits = make_repository(tmp_path / "engine", 3, {planted: GREEDY if subject == "memory" else SLOW_TO_LOAD})
    found = bisect(lockstep, dense, commits[0], "HEAD", "--on", subject, "--quick", "--max-time", "0.3")
    assert found.code == 1, found
    assert commits[planted].startswith(read_json(found.folder / "bisect.json")["first_changed"])


def test_a_mistake_in_the_search_is_named(lockstep, dense, tmp_path):
    commits = make_repository(tmp_path / "engine", 2, {})
    for found, cause in (
        (bisect(lockstep, dense, "v9", "main"), "no revision 'v9'"),
        (bisect(lockstep, dense, "main", commits[0]), "must be an earlier commit"),
        (bisect(lockstep, dense, commits[0], "main", build="true"), "no new .whl file"),
    ):
        assert (found.code, cause in found.text) == (2, True), found
    never = bisect(lockstep, dense, commits[0], "main", build="echo no compiler; false")
    assert (never.code, "no compiler" in never.text) == (3, True), never


def test_it_starts_on_a_merged_branch_passes_a_broken_submodule_and_spares_a_hooks_checkout(lockstep, dense, tmp_path):
    [root] = make_repository(engine := tmp_path / "engine", 1, {})
    git(engine, "commit", "--quiet", "--allow-empty", "--message=Before the merge")
    git(engine, "checkout", "--quiet", "-b", "side", root)
    git(engine, "commit", "--quiet", "--allow-empty", "--message=On the side")
    git(engine, "checkout", "--quiet", "main")
    git(engine, "merge", "--quiet", "--no-ff", "--message=The merge", "side")
    git(engine, "update-index", "--add", "--cacheinfo", f"160000,{root},stray")
    git(engine, "commit", "--quiet", "--message=A stray submodule")
    (engine / "adapter.py").write_text((engine / "adapter.py").read_text().replace(*WRONG))
    git(engine, "commit", "--quiet", "--all", "--message=The fault")
    (engine / "notes.txt").write_text("mine")
    hook = {"GIT_DIR": engine / ".git", "GIT_WORK_TREE": engine}
    build = f"git clean -fdx; {build_command(tmp_path / 'built.log')}"
    found = bisect(lockstep, dense, "side", "main", "--quick", build=build, env=hook)
    result = read_json(found.folder / "bisect.json")
    assert git(engine, "rev-parse", "main").startswith(result["first_changed"]), found
    assert git(engine, "rev-parse", "main~2").startswith(result["last_unchanged"])
    assert ["git submodule" in why for why in result["skipped"].values()] == [True]
    assert (engine / "notes.txt").read_text() == "mine"
