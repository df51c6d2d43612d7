import pytest

from lockstep._config.case_names import case_name, former_name
from lockstep._config.suite_files import load_suite


@pytest.mark.parametrize(
    ("model", "name"),
    [("a/net.py:build", "build"), ("a/net.onnx", "net"), ("ops:matmul", "matmul"), ("hf:a/b@c", "a/b")],
)
def test_a_case_is_named_after_its_model(model, name):
    assert case_name(model) == name


@pytest.mark.parametrize(
    ("name", "former"),
    [
        ("build", "net"),
        ("net:build batch=2", "net batch=2"),
        ("build: 2 against 1", "net: 2 against 1"),
        ("builder",) * 2,
    ],
)
def test_a_factorys_former_name_is_its_files(name, former):
    assert former_name(name, "a/net.py:build") == former


def test_namesakes_in_a_suite_are_told_apart_by_their_files(tmp_path):
    for name in ("a.py", "b.py"):
        (tmp_path / name).touch()
    path = tmp_path / "suite.toml"
    path.write_text("".join(f'[[models]]\nmodel = "{model}"\n' for model in ("a.py:build", "b.py:build", "b.py:small")))
    assert [spec.name for spec in load_suite(str(path))] == ["a:build", "b:build", "small"]
