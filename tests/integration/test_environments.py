"""What goes into an engine's environment and image, and from where."""

import functools
import os
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lockstep._runtime.environments.installing import install_wheels
from lockstep._runtime.environments.releases import _files


def write_wheel(folder, version):
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / (name := f"sample-{version}-py3-none-any.whl"), "w") as wheel:
        info = f"sample-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: sample\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    (folder / "index.html").write_text(f'<a href="{name}">{name}</a>')


@pytest.fixture
def indexes(tmp_path):
    """Two indexes with a version each, and one that answers 403 as a storage bucket does."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403) if self.path.startswith("/bucket") else super().do_GET()

    write_wheel(tmp_path / "main" / "sample", "2.0")
    write_wheel(tmp_path / "extra" / "sample", "1.0")
    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()


@pytest.fixture
def pip_conf(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    return tmp_path / "pip.conf"


@pytest.mark.parametrize(
    "settings",
    [
        "index-url = {url}/main\nextra-index-url =\n  {url}/bucket\n  {url}/extra",
        "index_url = {url}/extra\n[install]\nextra_index_url = {url}/main",
        "no-index = true\nfind-links = {folder}/absent {folder}/main/sample",
    ],
)
def test_a_pip_conf_that_works_for_pip_works_for_our_installs(indexes, pip_conf, tmp_path, settings):
    pip_conf.write_text("[global]\n" + settings.format(url=indexes, folder=tmp_path))
    install_wheels(["sample==2.0"], tmp_path / "python3.12", None, "install it")
    assert (tmp_path / "python3.12" / "site-packages" / "sample-2.0.dist-info").is_dir()


def test_releases_are_listed_from_all_of_pips_indexes(indexes, pip_conf):
    pip_conf.write_text(f"[global]\nindex-url = {indexes}/main\nextra-index-url = {indexes}/bucket {indexes}/extra")
    assert {file.version for file in _files("sample")} == {"1.0", "2.0"}
