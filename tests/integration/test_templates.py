"""A forked worker behaves as a new process does, and a template that cannot fork costs nothing but time."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec, RunSettings
from lockstep._engines.backends import parse_backend
from lockstep._models.fetching import fetch_model
from lockstep._runner.backend_run import BackendRun
from lockstep._runtime.pool import ServicePool
from lockstep._workload.making import workload_for
from lockstep_common.manifest import Variables, read_manifest
from lockstep_common.topology import cpus_for
from lockstep_services.server.environment import worker_variables
from lockstep_services.server.settings import Settings
from lockstep_services.server.templates import Templates
from lockstep_services.server.worker_process import WorkerProcess
from lockstep_services.worker import messages
from support import parent_of, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has templates")

MANIFEST = 'summary = ""\npackage = "numpy"\nversion = "1"\nconda = ["python"]\npreload = [".adapter"]\n'
PACKAGE = 'def environment(job):\n    return {"THREADS": str(job.threads)}\n'
ADAPTER = """
import json, os, resource, sys, tempfile, threading, time
import numpy as np
from lockstep_services.engine_api import Build, Runner

AT_IMPORT = {"importer": os.getpid(), "threads": os.environ["THREADS"], "temporary": tempfile.gettempdir()}

class Probe(Runner):
    load = run = outputs = lambda *_: {}

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [np.ones(1 << 20, np.uint8) for _ in range(20)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

def prepare(job):
    exec(job.options.get("code", ""))
    seen = {
        "pid": os.getpid(),
        "cpus": sorted(os.sched_getaffinity(0)),
        "folders": [os.getcwd(), os.environ["HOME"], tempfile.gettempdir()],
        "addresses": [np.empty(size, np.uint8).ctypes.data for size in (8 << 20, 200 << 20)],
        "faults": min(faults() for _ in range(4)),
    }
    runner = Probe()
    runner.build = Build({}, notes=[json.dumps(AT_IMPORT | seen)])
    return runner
"""


class Engine:
    def __init__(self, folder, cleanup):
        self.folder, self._cleanup = folder, cleanup
        for name, text in {"engine.toml": MANIFEST, "__init__.py": PACKAGE, "adapter.py": ADAPTER}.items():
            (folder / name).write_text(text)
        variables = worker_variables(Variables(), in_container=False)
        cache = folder.parent / "template-cache"
        self._settings = Settings(read_manifest(folder, "probe"), sys.executable, cache, folder, {}, variables)
        self.templates = Templates(self._settings)
        cleanup.callback(self.templates.end)

    def prepare(self, code="", threads=1, timeout_s=60, *, forks=True):
        template = self.templates.ready(threads, timeout_s) if forks else None
        worker = WorkerProcess(self._settings, Path(tempfile.mkdtemp(dir=self.folder)), cpus_for(threads), template)
        self._cleanup.callback(worker.end)
        command = messages.Prepare(
            "", "onnx", {}, [], {}, {"code": code}, {}, threads, "cpu", "", "cache", [], [], [], {}
        )
        *_, event = worker.call(command, timeout_s)
        return worker, event.get("failure") or json.loads(event["result"]["notes"][0])


@pytest.fixture
def engine(tmp_path):
    with ExitStack() as cleanup:
        yield Engine(tmp_path, cleanup)


def test_workers_share_an_import_and_have_their_own_folders_and_addresses(engine):
    started = [engine.prepare() for _ in range(4)]
    for worker, seen in started:
        assert seen["importer"] == parent_of(seen["pid"]) == started[0][1]["importer"]
        assert seen["folders"] == [str(worker.folder)] * 3
        assert seen["cpus"] == cpus_for(1)
    assert all(len({seen["addresses"][index] for _, seen in started}) > 1 for index in range(2))


def test_each_number_of_threads_has_its_own_import(engine):
    assert [engine.prepare(threads=count)[1]["threads"] for count in (1, 2, 1)] == ["1", "2", "1"]


@pytest.mark.parametrize("forks", [True, False])
def test_freed_buffers_are_used_again_without_page_faults(engine, forks):
    assert engine.prepare(forks=forks)[1]["faults"] < 20


def test_a_fork_reports_the_peak_memory_of_a_new_process(engine):
    workers = [engine.prepare(forks=forks)[0] for forks in (True, False)]
    forked, new = (
        next(worker.call(messages.Measure([], 1, 1, 0, False, [], False), 60))["result"] for worker in workers
    )
    assert forked["peak_rss_mb"] == pytest.approx(new["peak_rss_mb"], rel=0.1)


@pytest.mark.parametrize("forks", [True, False])
@pytest.mark.parametrize(("code", "ending"), [("os._exit(5)", "exited with code 5"), ("os.abort()", "SIGABRT")])
def test_a_crash_is_told_with_the_log(engine, forks, code, ending):
    _, failure = engine.prepare(f"os.write(2, b'last words'); {code}", forks=forks)
    assert failure["message"].endswith(ending)
    assert "last words" in failure["details"]
    assert "pid" in engine.prepare(forks=forks)[1]


def test_workers_end_with_their_template_and_later_ones_start_afresh(engine):
    worker, seen = engine.prepare()
    os.kill(seen["importer"], signal.SIGKILL)
    wait_for(lambda: parent_of(seen["pid"]) != seen["importer"])
    assert "SIGKILL" in next(worker.call(messages.Profile(1), 60))["failure"]["message"]
    _, seen = engine.prepare()
    assert seen["importer"] == seen["pid"]


def test_an_import_that_starts_a_thread_is_not_forked(engine):
    (engine.folder / "adapter.py").write_text(f"{ADAPTER}threading.Thread(target=time.sleep, args=[600]).start()")
    _, seen = engine.prepare()
    assert seen["importer"] == seen["pid"]


def test_an_import_that_fails_or_hangs_is_reported(engine):
    (engine.folder / "adapter.py").write_text("raise OSError('planted')")
    assert engine.prepare()[1]["message"] == "probe does not import: planted"
    (engine.folder / "adapter.py").write_text("import time; time.sleep(600)")
    engine.templates.start(2)
    assert not engine.templates.are_idle(0.1)
    assert engine.prepare(threads=2, timeout_s=1)[1]["kind"] == "KIND_TIMEOUT"
    assert engine.templates.are_idle(0)


def test_backends_that_share_a_client_are_renewed_from_several_threads(dense):
    spec, backend, progress = CaseSpec.of(str(dense)), parse_backend("onnxruntime"), Progress(quiet=True)
    with closing(ServicePool(RunSettings("local"), progress)) as pool, ThreadPoolExecutor() as threads:
        workload = workload_for(spec, fetch_model(spec, pool, progress), pool)
        [client] = pool.connect([backend], threads=1)
        assert not client.description.importing
        runs = [BackendRun(backend, "local", client, workload) for _ in range(3)]
        for run in runs:
            run.prepare(1, lambda _: None)
        list(threads.map(BackendRun.renew, runs))
        assert all(run.time(1, 1, 0) and len(run.answers) == 1 for run in runs)


def test_services_can_start_before_the_slow_imports():
    code = "import sys, lockstep._cli.process, lockstep._workflows.head_start; print(*sys.modules)"
    assert not {"numpy", "onnx", "grpc"} & {*subprocess.check_output([sys.executable, "-c", code], text=True).split()}
