"""Runs the checks that import PyTorch in an environment that has it, and reports each function as a test."""

import ast
import functools
import subprocess
from dataclasses import dataclass
from xml.etree import ElementTree

import pytest

from support import TESTS, python_with_torch

FOLDER = TESTS / "with_torch"


def functions_in(file):
    """Yields each function's name with its -m expression, and twice if only some of its cases are marked `full`."""
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test"):
            decorators = [*map(ast.unparse, node.decorator_list)]
            if "pytest.mark.full" not in decorators:
                yield node.name, "not full"
            if any("pytest.mark.full" in decorator for decorator in decorators):
                yield node.name, "full"


def checks():
    for file in sorted(FOLDER.glob("check_*.py")):
        for name, selection in functions_in(file):
            is_full = selection == "full"
            title = f"{file.stem}-{name}{'-full' * is_full}"
            yield pytest.param(file, name, selection, id=title, marks=[pytest.mark.full] * is_full)


@dataclass(frozen=True)
class InnerRun:
    code: int
    output: str
    cases: list[ElementTree.Element]

    def cases_of(self, name):
        return [case for case in self.cases if case.get("name", "").partition("[")[0] == name]

    def failures_of(self, name):
        found = [(case, part) for case in self.cases_of(name) for part in case if part.tag in ("failure", "error")]
        return [f"{case.get('name')}\n{part.text}" for case, part in found]


@pytest.fixture(scope="module")
def inner_run(tmp_path_factory):
    """Importing PyTorch is slow, so one process runs all that is selected of a file."""

    @functools.cache
    def run(file, selection):
        folder = tmp_path_factory.mktemp(file.stem)
        report = folder / "junit.xml"
        command = [python_with_torch(), "-m", "pytest", file, "-m", selection, "-q", "-p", "no:cacheprovider"]
        command += [f"--basetemp={folder / 'tmp'}", f"--junitxml={report}"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        cases = [*ElementTree.parse(report).iter("testcase")] if report.exists() else []
        return InnerRun(done.returncode, done.stdout[-20_000:] + done.stderr, cases)

    return run


@pytest.mark.parametrize(("file", "name", "selection"), [*checks()])
def test_where_pytorch_is(inner_run, file, name, selection):
    run = inner_run(file, selection)
    assert run.cases_of(name), f"{name} did not run\n{run.output}"
    if failures := run.failures_of(name):
        pytest.fail("\n\n".join(failures), pytrace=False)
    # Trouble that no function accounts for, such as a crash at exit, fails them all.
    if not any(run.failures_of(other) for other, _ in functions_in(file)):
        assert run.code == 0, run.output
    skips = [case.find("skipped") for case in run.cases_of(name)]
    if None not in skips:
        pytest.skip(skips[0].get("message"))
