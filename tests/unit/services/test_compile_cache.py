import pytest

from lockstep_services.server.compile_cache import source_hashes


@pytest.mark.parametrize(
    ("file", "changes"), [("adapter.py", True), ("kernels/add.c", True), ("__pycache__/adapter.pyc", False)]
)
def test_the_compile_cache_follows_the_engines_files(tmp_path, file, changes):
    before = source_hashes([tmp_path])
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("new")
    assert (source_hashes([tmp_path]) != before) == changes
