"""`hf:` models, from the real huggingface_hub client and a small hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import Graph

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        _, *parts = self.path.partition("?")[0].removeprefix("/api/models").split("/", 5)
        commit = COMMITS.get(parts[3], parts[3]) if len(parts) > 3 else COMMITS["main"]
        files, headers = self.server.commits.get(commit), {"X-Repo-Commit": commit, "Retry-After": 0}
        if files is None:
            status, body, headers = 404, b"", {"X-Error-Code": "RevisionNotFound"}
        elif parts[2:3] == ["resolve"]:
            status, body = self.server.file_status if "config" in parts[4] else 200, files[parts[4]]
            self.server.asked.add(parts[4])
        else:
            listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            status, body = self.server.listing_status, json.dumps(listing).encode()
        self.send_response(status)
        for name, value in {**headers, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def repository(folder, seed):
    (folder / "data").mkdir(parents=True)
    graph = Graph(seed=seed)
    graph.output(graph.MatMul(graph.input("x", 1, 64), graph.weights(64, 64)))
    graph.save(folder / "model.onnx", save_as_external_data=True, location="data/weights.bin")
    files = {f"onnx/{name}": (folder / name).read_bytes() for name in ("model.onnx", "data/weights.bin")}
    return files | {"onnx/model.onnx_unused_data": b"large", "preprocessor_config.json": b"{}"}


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.commits = {commit: repository(tmp_path / commit, seed) for seed, commit in enumerate(COMMITS.values())}
    server.asked, server.listing_status, server.file_status = set(), 200, 200
    server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": tmp_path / "hf"}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()


def test_a_revision_is_fetched_with_the_files_that_it_refers_to_and_its_commit_is_recorded(lockstep, hub):
    latest, tagged = (lockstep.run(name, "onnxruntime", env=hub.env).case for name in ("hf:a/b", "hf:a/b@v1"))
    assert [(case["name"], case["model_commit"]) for case in (latest, tagged)] == [("a/b", x) for x in COMMITS.values()]
    assert latest["model_sha256"] != tagged["model_sha256"]
    assert hub.asked == {"onnx/model.onnx", "onnx/data/weights.bin", "preprocessor_config.json"}
    assert "has no revision v9" in lockstep.run("hf:a/b@v9", "onnxruntime", env=hub.env).text


def test_offline_the_hubs_cache_is_used_with_its_shared_blobs(lockstep, hub, tmp_path):
    assert lockstep.run("hf:a/b", "onnxruntime", env=hub.env).statuses == ["ok"]
    # With Xet, a repository's blob is a link into a folder that all repositories share.
    cache = tmp_path / "hf" / "hub"
    for index, blob in enumerate([*cache.glob("models--a--b/blobs/*")]):
        (cache / "blobs" / f"{index:02}").mkdir(parents=True)
        blob.symlink_to(blob.rename(cache / "blobs" / f"{index:02}" / blob.name))
    offline = {"HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": 1}
    outcome = lockstep.run("hf:a/b", "onnxruntime", env=offline)
    assert outcome.statuses == ["ok"], outcome
    assert outcome.case["model_commit"] == COMMITS["main"], outcome
    assert lockstep.run(next(cache.glob("*/snapshots/*/onnx/model.onnx")), "onnxruntime").statuses == ["ok"]
    assert lockstep.run("hf:a/other", "onnxruntime", env=offline).case["verdict"] == "skipped"


@pytest.mark.parametrize(
    ("stage", "status"),
    [
        ("listing_status", 429),
        *((stage, 503) for stage in ("listing_status", "file_status")),
    ],
)
def test_a_hub_that_refuses_fails_the_suite_and_is_no_skip(lockstep, hub, dense, tmp_path, stage, status):
    setattr(hub, stage, status)
    (tmp_path / "s.toml").write_text("[[models]]\nmodel = 'hf:a/b'\n[[models]]\nmodel = 'dense.onnx'")
    outcome = lockstep.run("s.toml", "onnxruntime", command="suite", env=hub.env)
    assert outcome.code == 3
    assert [case["verdict"] for case in outcome.report["cases"]] == ["incomplete", "unchecked"]
    assert f"HTTP {status}" in outcome.text
