"""Engines that live outside Lockstep: in a folder, or in an installed package."""

import shutil
import subprocess
import sys

import pytest

from support import ROOT, assert_all_agree

EXAMPLE = ROOT / "examples" / "engines" / "reference"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Returns a folder into which pip has installed the example engine."""
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", folder, EXAMPLE], check=True)
    return folder


def test_an_installed_package_adds_its_engine(lockstep, dense, site, launcher):
    outcome = lockstep.run(dense, "onnxruntime", "reference", launcher=launcher, env={"PYTHONPATH": site})
    assert_all_agree(outcome)
    assert outcome.results["reference"]["engine"] == "reference"


@pytest.mark.parametrize("has_init", [True, False])
def test_an_engine_imports_its_own_modules_and_not_its_neighbours(lockstep, dense, site, tmp_path, has_init):
    package = shutil.copytree(site, tmp_path / "site") / "lockstep_reference"
    if not has_init:
        (package / "__init__.py").unlink()
    (package.parent / "neighbour.py").touch()
    (package / "adapter.py").rename(package / "evaluator.py")
    (package / "adapter.py").write_text(
        "from importlib.util import find_spec\n"
        "from .evaluator import prepare\n"
        "assert __package__ == 'lockstep_services.engines.reference'\n"
        "assert not find_spec('neighbour')\n"
        "assert not find_spec('lockstep_services.engines.neighbour')\n"
    )
    outcome = lockstep.run(dense, "reference", env={"PYTHONPATH": package.parent})
    assert outcome.statuses == ["ok"], outcome


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("lockstep_services.__main__", {"numpy", "lockstep_services.engine_api"}),
        ("lockstep_services.worker.commands", {"grpc", "msgspec", "onnx"}),
        ("lockstep_services.worker.messages", {"grpc", "msgspec", "numpy"}),
        ("lockstep_services.engine_api", {"grpc", "msgspec", "onnx"}),
    ],
)
def test_a_module_imports_nothing_that_its_environment_may_lack(module, unwanted):
    code = f"import sys, {module}; print(*sys.modules)"
    assert unwanted & set(subprocess.check_output([sys.executable, "-c", code], text=True).split()) == set()
