"""Lockstep's own package: built, resolved and installed with the package index."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from lockstep._runtime.environments.indexes import installer_environment, uv_pip
from support import ROOT, read_json

NOBODY = 65534


def test_the_wheel_ships_pins_suites_and_the_dockerfile(tmp_path):
    command = [
        find_uv_bin(),
        "build",
        "--quiet",
        "--wheel",
        f"--python={sys.executable}",
        f"--out-dir={tmp_path}",
        ROOT,
    ]
    subprocess.run(command, check=True, env=installer_environment())
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert wheel.read("lockstep/_runtime/environments/Dockerfile") == (ROOT / "docker/Dockerfile").read_bytes()
        assert {
            "lockstep/_config/suites/default.toml",
            "lockstep/_render/templates/report.html.jinja",
            "lockstep_proto/benchmark.proto",
            "lockstep_services/engines/tvm/engine.toml",
            "lockstep_services/service.toml",
        } <= set(wheel.namelist())


def test_the_msc_extra_brings_no_torchvision():
    """PyPI's torchvision pins a CUDA build of PyTorch, which would replace the user's own."""
    project = ROOT / "pyproject.toml"
    extra = tomllib.loads(project.read_text())["project"]["optional-dependencies"]["msc"]
    wanted = "\n".join(name for name in extra if not name.startswith("torch>"))
    resolved = uv_pip("compile", "-", "--no-emit-package=torch", purpose="resolve it", stdin=wanted)
    assert "torch-pruning==" in resolved
    assert "torchvision" not in resolved


@pytest.fixture(scope="module")
def home():
    """Returns the home of a user who is not root. It has its own Python, since ours may lie where they cannot read."""
    if os.geteuid() != 0:
        pytest.skip("only root can become another user")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(
            sys.base_prefix, Path(folder) / "python", ignore=shutil.ignore_patterns("site-packages", "test")
        )
        subprocess.run(["git", "clone", "--quiet", "--bare", ROOT, Path(folder) / "lockstep.git"], check=True)
        subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
        subprocess.run(["chown", "-R", f"{NOBODY}:{NOBODY}", folder], check=True)
        yield Path(folder)


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_user_who_is_not_root_installs_it_and_runs_the_operators(home, source, launcher):
    settings = installer_environment()
    env = {name: value for name, value in settings.items() if re.search("INDEX|CERT|CA_BUNDLE|(?i:proxy)", name)}
    env |= {"PIP_INDEX_URL": settings["UV_DEFAULT_INDEX"]} if "UV_DEFAULT_INDEX" in settings else {}
    env |= {"HOME": str(home), "PATH": os.defpath, "LD_LIBRARY_PATH": str(home / "python" / "lib")}
    groups = [Path("/var/run/docker.sock").stat().st_gid] if launcher == "docker" else []

    def call(*command):
        who = {"user": NOBODY, "group": NOBODY, "extra_groups": groups}
        done = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True, check=False, **who)
        assert done.returncode == 0, done.stdout + done.stderr

    if not (home / source).exists():
        call(home / "python" / "bin" / f"python{platform.python_version().rpartition('.')[0]}", "-m", "venv", source)
        given = next(home.glob("*.whl")) if source == "wheel" else f"git+file://{home}/lockstep.git"
        call(home / source / "bin" / "pip", "install", "--quiet", given)
    call(
        home / source / "bin" / "lockstep", "suite", "ops", "--launcher", launcher, "--iterations", "1", "--out", "out"
    )
    results = [result for case in read_json(home / "out" / "report.json")["cases"] for result in case["results"]]
    assert [(one["status"], one["agrees"], one["launcher"]) for one in results] == [("ok", True, launcher)] * 7 * 5
    if (source, launcher) == ("git", "docker"):
        call(home / source / "bin" / "lockstep", "clean")
