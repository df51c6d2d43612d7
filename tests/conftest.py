import json
import os
import pkgutil
import socket
import subprocess

import pytest

# The `lockstep` command sets these before it imports gRPC and NumPy.
os.environ.update(GRPC_VERBOSITY="NONE", GRPC_ENABLE_FORK_SUPPORT="0", OPENBLAS_NUM_THREADS="1")
# Where this is set, each of the hundreds of processes that the tests start would compile its imports anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
pytest.register_assert_rewrite("support")

from kept_services import PinnedAndLocal  # noqa: E402
from lockstep._base.cache import release_cache  # noqa: E402
from lockstep._base.errors import BackendFailure  # noqa: E402
from lockstep._runtime.keeper import keeping  # noqa: E402
from support import TESTS, TOKEN, Graph, Lockstep  # noqa: E402

os.environ["LOCKSTEP_ENGINE_PATH"] = str(TESTS / "engines")
os.environ["LOCKSTEP_TOKEN"] = TOKEN
os.environ["COLUMNS"] = "80"


def pytest_collection_modifyitems(items):
    """Workers take whole files in this order. The unit tests are short, so they go last and even out the ends."""
    items.sort(key=lambda item: (item.path.is_relative_to(TESTS / "unit"), item.path.name, item.path))


def _call_here(function, arguments, _timeout_s):
    try:
        return pkgutil.resolve_name(function)(**json.loads(json.dumps(arguments, default=str)))
    except Exception as error:
        raise BackendFailure("error", repr(error)) from error


@pytest.fixture(scope="session", autouse=True)
def kept_services():
    with pytest.MonkeyPatch.context() as patch, keeping(PinnedAndLocal()):
        # Importing onnxscript anew takes longer than a small model's rewrite. Commands that tests start still do that.
        patch.setattr("lockstep._onnx.normalising.cached.call_isolated", _call_here)
        yield


@pytest.fixture(scope="session")
def docker_client():
    from lockstep._runtime.environments.images import find_base_image
    from lockstep._runtime.launchers.containers import connect

    try:
        client = connect()
        find_base_image(client, pull=True)
    except BackendFailure as failure:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(failure))
    return client


@pytest.fixture(params=["local", pytest.param("docker", marks=pytest.mark.docker)])
def launcher(request):
    if request.param == "docker":
        request.getfixturevalue("docker_client")
    return request.param


@pytest.fixture
def lockstep(tmp_path):
    command = Lockstep(tmp_path)
    yield command
    command.stop_all()


@pytest.fixture
def dense(tmp_path):
    graph = Graph()
    graph.output(graph.Tanh(graph.MatMul(graph.input("x", "batch", 32), graph.weights(32, 16))), name="y")
    return graph.save(tmp_path / "dense.onnx")


@pytest.fixture
def closed_address():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture
def small_disk(tmp_path):
    (tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", tmp_path / "disk"], check=False).returncode:
        pytest.skip("only root can mount a small disk")
    yield tmp_path / "disk"
    subprocess.run(["umount", "--lazy", tmp_path / "disk"], check=True)


@pytest.fixture
def this_process_cache(tmp_path, monkeypatch):
    release_cache()
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path))
    yield tmp_path
    release_cache()


@pytest.fixture(params=sorted((TESTS / "released").glob("*/")), ids=lambda folder: folder.name)
def release(request):
    return request.param
