"""The manual's links lead somewhere, and its example programs work."""

import os
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from lockstep_proto.benchmark_pb2 import LeaseRequest
from lockstep_proto.benchmark_pb2_grpc import BenchmarkStub
from support import serve

ROOT = next(folder for folder in Path(__file__).parents if (folder / "pyproject.toml").exists())
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TOKEN = "some-secret"


def prose(page):
    """Returns a page without its code blocks, in which `#` and `](` mean something else."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """Returns the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yields the text, the file and the anchor of each relative link."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    broken = [
        link for link, file, anchor in links(page) if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {file for _, file, _ in links(ROOT / "README.md")}
    assert [page for page in PAGES[1:] if page.resolve() not in listed] == []


@pytest.fixture
def address(lockstep):
    return serve(lockstep, "onnxruntime", env={"LOCKSTEP_TOKEN": TOKEN}).removeprefix("grpc://")


def example(name, *arguments, token=TOKEN):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    environment = {**os.environ, "LOCKSTEP_TOKEN": token}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)


@pytest.fixture
def inputs(tmp_path):
    """Holds more than one chunk of an upload."""
    np.savez(tmp_path / "in.npz", x=np.random.default_rng(0).standard_normal((10_000, 32), np.float32))
    return tmp_path / "in.npz"


def test_the_example_client_runs_and_times_a_model(address, dense, inputs, tmp_path):
    client = example("client.py", address, dense, inputs, "--save", tmp_path / "out.npz")
    assert client.returncode == 0, client.stderr
    assert "median of 100 calls" in client.stdout
    [expected] = ReferenceEvaluator(str(dense)).run(None, dict(np.load(inputs)))
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], expected, atol=1e-5, strict=True)


def test_the_example_client_reports_a_wrong_token(address, dense, inputs):
    assert example("client.py", address, dense, inputs, token="wrong").stderr.startswith("UNAUTHENTICATED")


def test_the_example_client_reports_an_engines_failure(address, inputs):
    assert example("client.py", address, inputs, inputs).stderr.startswith("KIND_")


@pytest.mark.full
def test_the_example_client_renews_its_lease_and_releases_it(address):
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        client = runpy.run_path(str(ROOT / "examples/client.py"))["Client"](channel, TOKEN)

        def ask_as_another_client():
            return BenchmarkStub(channel).Lease(LeaseRequest(), metadata=[("authorization", f"Bearer {TOKEN}")])

        with client.lease():
            time.sleep(ask_as_another_client().expires_in_s + 3)
            assert client.upload(b"needs the lease")
        assert ask_as_another_client().lease


def test_the_tutorials_mismatch_is_still_there(lockstep, tmp_path):
    assert example("make_samples.py", tmp_path).returncode == 0
    assert lockstep.run("upsampler.onnx", "onnxruntime", "tvm").case["verdict"] == "mismatch"
