"""Other releases of an engine, and users' own builds."""

import http.server
import io
import json
import secrets
import subprocess
import sys
import threading
import zipfile

import pytest

import networks
from support import assert_all_agree


@pytest.fixture
def private_index():
    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            builds = ["1.9.0-cp39-cp39", "1.20.0-cp312-cp312", "1.100.0-cp312-cp312", "2.0rc1-cp312-cp312"]
            names = [
                f"onnxruntime-{build}-linux_{machine}.whl" for build in builds for machine in ("x86_64", "aarch64")
            ]
            self.send_response(200 if self.headers["Authorization"] else 401)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write("".join(f'<a href="{name}">{name}</a>' for name in names).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://me:secret@127.0.0.1:{server.server_port}/simple"
        server.shutdown()


def test_a_version_that_does_not_exist_lists_those_that_do(lockstep, dense, private_index):
    outcome = lockstep.run(dense, "onnxruntime", "onnxruntime@1.20", env={"UV_DEFAULT_INDEX": private_index})
    assert outcome.code == 2
    assert outcome.text.rpartition("there are: ")[2] == "1.20.0, 1.100.0"


def test_without_an_index_only_the_unknown_release_is_unavailable(lockstep, dense, closed_address):
    lockstep.run(dense, "onnxruntime")
    env = {"UV_DEFAULT_INDEX": closed_address.replace("//", "//me:secret@")}
    outcome = lockstep.run(dense, "onnxruntime", "onnxruntime@1.19.99", env=env)
    assert outcome.code == 3
    assert outcome.statuses == ["ok", "unavailable"]
    assert "secret" not in outcome.text + json.dumps(outcome.report)


@pytest.mark.full
def test_an_old_release_gets_the_dependencies_of_its_day(lockstep, launcher, dense):
    outcome = lockstep.run(dense, "onnxruntime", "old=onnxruntime@1.18.1", launcher=launcher)
    assert_all_agree(outcome)
    old = outcome.results["old"]
    assert old["version"] == "1.18.1"
    assert old["packages"]["protobuf"] == "5.27.2"
    assert old["packages"]["numpy"] == "1.26.4"


@pytest.mark.full
def test_your_own_wheel_runs_and_a_rebuilt_one_is_not_taken_for_it(lockstep, dense, tmp_path):
    download = "download --quiet --no-deps --only-binary=:all: --python-version=3.12 onnxruntime==1.32.0 --dest"
    subprocess.run([sys.executable, "-m", "pip", *download.split(), tmp_path], check=True)
    [wheel] = tmp_path.glob("*.whl")
    backend = f"mine=onnxruntime:wheel={wheel.name}"
    assert_all_agree(lockstep.run(dense, "onnxruntime", backend))

    patch = b"\n_run = InferenceSession.run\nInferenceSession.run = lambda *a: [-y for y in _run(*a)]\n"
    with zipfile.ZipFile(io.BytesIO(wheel.read_bytes())) as original, zipfile.ZipFile(wheel, "w") as rebuilt:
        for member in original.infolist():
            rebuilt.writestr(member, original.read(member) + patch * (member.filename == "onnxruntime/__init__.py"))
    outcome = lockstep.run(dense, "onnxruntime", backend)
    mine = outcome.results["mine"]
    assert outcome.code == 1
    assert mine["version"] == "1.32.0"
    assert wheel.name in mine["build"]
    assert "holds onnxruntime, not tvm" in lockstep.run(dense, f"tvm:wheel={wheel.name}").text


@pytest.mark.full
@pytest.mark.docker
def test_your_own_image_runs_with_its_python_path(lockstep, docker_client, dense):
    complete = {"LOCKSTEP_COMPLETE_IMAGES": 1}
    base = lockstep.run(dense, "onnxruntime", launcher="docker", env=complete).case["results"][0]["image_id"]
    recipe = f"""FROM {base}
        USER root
        RUN mv /opt/lockstep/engine /opt/mine && rm -r /opt/lockstep && mkdir /build \\
         && mv /opt/mine/lib/python3.12/site-packages/onnxruntime* /build \\
         && sed -i 's/^Version: .*/Version: 9.9+mine/' /build/*.dist-info/METADATA
        ENV PATH=/opt/mine/bin:$PATH PYTHONPATH=/build
        ENTRYPOINT ["false"]"""
    tag = f"lockstep-test:{secrets.token_hex(4)}"
    docker_client.images.build(fileobj=io.BytesIO(recipe.encode()), tag=tag, rm=True)
    known = {name for image in docker_client.images.list() for name in image.tags}
    try:
        outcome = lockstep.run(dense, "onnxruntime", f"mine=onnxruntime:image={tag}", launcher="docker")
        assert lockstep.run(dense, f"onnxruntime:image={tag}", launcher="local", out="unused").code == 2
    finally:
        own = docker_client.images.get(tag).attrs["RootFS"]["Layers"][-1]
        built = [image for image in docker_client.images.list() if own in image.attrs["RootFS"]["Layers"]]
        for name in [*({name for image in built for name in image.tags} - known), tag]:
            docker_client.images.remove(name)
    assert_all_agree(outcome)
    assert outcome.results["mine"]["version"] == "9.9+mine"
    assert outcome.results["mine"]["build"] == f"image {tag}"
    assert "there is no image" in lockstep.run(dense, f"onnxruntime:image={tag}", launcher="docker").text


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("tvm@0.26.0:image=mine", "give one"),
        ("tvm:wheel=dense.onnx", "is no wheel"),
        ("tvm:wheel=a-1-py3-none-any.whl", "No such"),
    ],
)
def test_bad_builds_are_bad_usage(lockstep, dense, backend, message):
    outcome = lockstep.run(dense, backend)
    assert outcome.code == 2
    assert message in outcome.text


@pytest.mark.full
@pytest.mark.parametrize(
    "backends",
    [
        ["pytorch", "pytorch@2.14.1", "pytorch@2.1.2"],
        ["tvm", "tvm@0.27.0", "tvm@0.26.0", "tvm@0.25.0.post1", "tvm@0.25.0"],
    ],
)
def test_releases_side_by_side_on_their_fast_paths(lockstep, tmp_path, backends):
    outcome = lockstep.run(networks.convolutional(13).save(tmp_path / "m.onnx"), *backends)
    assert_all_agree(outcome)
    results = outcome.case["results"]
    assert [result["version"] for result in results[1:]] == [backend.partition("@")[2] for backend in backends[1:]]
    assert len({result["converter"] for result in results}) == 1
    assert [note for result in results for note in result["notes"]] == []
