"""Runs the checks that import PyTorch, in an environment that has it."""

import subprocess

import pytest

from support import TESTS, python_with_torch

FOLDER = TESTS / "with_torch"


@pytest.mark.parametrize(
    ("file", "marks"),
    [
        ("check_processors.py", "not full"),
        ("check_tools.py", "not full"),
        ("check_wrapper.py", "not full"),
        pytest.param("check_wrapper.py", "full", marks=pytest.mark.full),
    ],
)
def test_where_pytorch_is(file, marks, tmp_path):
    command = [python_with_torch(), "-m", "pytest", FOLDER / file, "-m", marks, f"--basetemp={tmp_path}", "-q"]
    done = subprocess.run([*command, "-p", "no:cacheprovider"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr
