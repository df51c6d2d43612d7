"""Builds small ONNX models, and runs the real `lockstep` command."""

import contextlib
import functools
import io
import json
import os
import subprocess
import sys
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import typer

from lockstep._base.cache import build_once, cache_root, fingerprint
from lockstep._base.progress import Progress
from lockstep._cli.app import app
from lockstep._cli.process import report_error
from lockstep._engines.backends import parse_backend
from lockstep._runtime.environments.indexes import uv_pip
from lockstep._runtime.launchers.local import LocalLauncher
from lockstep._schema.measurements import Round
from lockstep._schema.report import Result
from lockstep._stats.intervals import latency
from lockstep_common.host import cpu_features

TESTS = Path(__file__).parent
ROOT = TESTS.parent
CASES = TESTS / "cases"
SAMPLES = TESTS / "samples"
# MegEngine's nchw88 cannot run a convolution on AMD's CPUs with AVX-512.
HAS_NCHW88 = not {"avx512f", "sse4a"} <= cpu_features()
TOKEN = "secret"
ENGINES = ["onnxruntime", "pytorch", "tvm", "tvm-lockstep", "megengine"]


class Graph:
    """`graph.Relu(x)` adds a node and returns its output's name. Other inputs become initializers."""

    def __init__(self, opset=18, seed=0):
        self.opset = opset
        self.random = np.random.default_rng(seed)
        self.nodes, self.inputs, self.outputs, self.initializers = [], [], [], []

    def input(self, name, *shape, dtype="float32"):
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(onnx.helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, value):
        array = np.asarray(value)
        name = f"c{len(self.initializers)}"
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.initializers.append(onnx.numpy_helper.from_array(array, name))
        return name

    def weights(self, *shape):
        return self.constant(self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:])))

    def __getattr__(self, op_type):
        def add(*inputs, name=None, outputs=1, **attributes):
            name = name or f"{op_type}_{len(self.nodes)}"
            made = [f"{name}_out{index}" for index in range(outputs)]
            sources = [x if isinstance(x, str) else self.constant(x) for x in inputs]
            self.nodes.append(onnx.helper.make_node(op_type, sources, made, name, **attributes))
            return made[0] if outputs == 1 else made

        return add

    def output(self, *tensors, name=None):
        if name:
            self.nodes.append(onnx.helper.make_node("Identity", tensors, [name]))
        self.outputs += [name] if name else tensors

    def model(self):
        graph = onnx.helper.make_graph(self.nodes, "test", self.inputs, [], self.initializers)
        versions = {"": self.opset} | {node.domain: 1 for node in self.nodes if node.domain}
        opsets = [onnx.helper.make_opsetid(*entry) for entry in versions.items()]
        model = onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets)
        known = {value.name: value for value in onnx.shape_inference.infer_shapes(model).graph.value_info}
        model.graph.output.extend(known[name] for name in self.outputs)
        return model

    def save(self, path, **options):
        onnx.save(self.model(), path, **options)
        return path


def _no_constants(name):
    raise AssertionError(f"{name} is no strict JSON")


def read_json(path):
    return json.loads(Path(path).read_text(), parse_constant=_no_constants)


def result_of(label, milliseconds=10.0, *, rounds=24, **fields):
    """A timed result as a report holds it, with 1% of noise."""
    random = np.random.default_rng(list(f"{label}{milliseconds}".encode()))
    samples = milliseconds * np.exp(random.normal(0, 0.01, (rounds, 5)))
    timed = [
        Round(process=i * 4 // rounds, calls_per_sample=1, samples_ms=row.tolist()) for i, row in enumerate(samples)
    ]
    return Result(
        **{"label": label, "backend": label, "status": "ok", "rounds": timed, "latency_ms": latency(timed)} | fields
    )


@dataclass
class Outcome:
    code: int
    stdout: str
    stderr: str
    folder: Path

    @property
    def report(self):
        return read_json(self.folder / "report.json")

    @property
    def case(self):
        [case] = self.report["cases"]
        return case

    @property
    def results(self):
        return {result["label"]: result for result in self.case["results"]}

    @property
    def statuses(self):
        return [result["status"] for result in self.case["results"]]

    @property
    def text(self):
        """Both streams, whichever way their lines were wrapped."""
        return " ".join((self.stdout + self.stderr).split())

    def __repr__(self):
        return f"exit {self.code}\n{self.stdout}\n{self.stderr}"


@functools.cache
def _command():
    return typer.main.get_command(app)


def _exit_code(arguments):
    try:
        return _command()(arguments, prog_name="lockstep")
    except SystemExit as ending:
        return int(ending.code or 0)
    except Exception as error:
        return report_error(error)


class Lockstep:
    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def start(self, *arguments, env=None):
        process = subprocess.Popen(
            [sys.executable, "-m", "lockstep", *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._started.append(process)
        return process

    def finish(self, process, out="out"):
        stdout, stderr = process.communicate(timeout=3000)
        return Outcome(process.returncode, stdout, stderr, self.folder / out)

    def __call__(self, *arguments, env=None, out="out"):
        """Runs the command in this process, or in a new one if `env` is given, even as an empty dict."""
        if env is not None:
            return self.finish(self.start(*arguments, env=env), out)
        words = [*map(str, arguments)]
        stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace", write_through=True) for _ in "12")
        with (
            contextlib.chdir(self.folder),
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
            mock.patch.object(sys, "argv", ["lockstep", *words]),
        ):
            code = _exit_code(words)
        return Outcome(code, stdout.buffer.getvalue().decode(), stderr.buffer.getvalue().decode(), self.folder / out)

    def run(self, model, *backends, flags=(), command="run", launcher="local", iterations=2, env=None, out="out"):
        """As briefly as can be, unless `iterations` is None."""
        counts = ["--iterations", iterations, "--warmup", 0] if iterations else []
        named = [part for backend in backends for part in ("-b", backend)]
        where = ["--launcher", launcher] if launcher else []
        return self(command, model, *named, *where, "--out", out, *counts, *flags, env=env, out=out)

    def stop_all(self):
        for process in self._started:
            if process.poll() is None:
                process.terminate()
                process.communicate(timeout=30)


def given(case, *, expected=True):
    """The flags that pass one of the known cases its files."""
    folder = CASES / case
    return ["--inputs", folder / "inputs.npz", *(["--expected", folder / "expected.npz"] if expected else [])]


def engine_python(backend):
    return LocalLauncher(Progress()).build(parse_backend(backend))


def wait_for(condition, seconds=600):
    give_up = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < give_up, "gave up waiting"
        time.sleep(0.1)
    return found


def assert_all_agree(outcome):
    """Names the outputs that differ, and fails where a backend left its usual path."""
    assert outcome.code in (0, 1, 3), outcome
    assert [d for case in outcome.report["cases"] for pair in case["agreement"] for d in pair["differences"]] == []
    assert {case["verdict"] for case in outcome.report["cases"]} == {"agree"}, outcome
    assert outcome.code == 0, outcome


def python_with_torch():
    """PyTorch's pinned environment, with this checkout's `lockstep` installed on top of it."""
    base = engine_python("pytorch")

    def build(folder):
        subprocess.run([base, "-m", "venv", "--without-pip", "--system-site-packages", folder / "env"], check=True)
        where = [f"--python={folder / 'env'}", f"--constraint={ROOT / 'constraints.txt'}"]
        uv_pip("install", *where, f"--editable={ROOT}", "pytest", purpose="install lockstep")

    key = fingerprint(base, ROOT, [(ROOT / name).read_text() for name in ("pyproject.toml", "constraints.txt")])
    return build_once(cache_root() / "models" / f"with-torch-{key}", build) / "env" / "bin" / "python"


def processes_using(folder):
    """Services and workers inherit a TMPDIR that lies in the test's folder."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if f"TMPDIR={folder}".encode() in (process / "environ").read_bytes():
                found[int(process.name)] = (process / "cmdline").read_text()
        except OSError:
            continue
    return found


def parent_of(pid):
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def workers_using(folder):
    """A forked worker has its template's command line."""
    found = processes_using(folder)
    templates = {pid for pid, line in found.items() if "\0template\0" in line}
    return {pid: line for pid, line in found.items() if "\0work\0" in line or parent_of(pid) in templates}


def containers_of(client, process, label=None):
    labels = [f"dev.lockstep.owner={process.pid}", *([f"dev.lockstep.backend={label}"] if label else [])]
    return client.containers.list(all=True, filters={"label": labels}, ignore_removed=True)


def is_working(container):
    rows = (container.top()["Processes"] or []) if container.status == "running" else []
    # A forked worker has its template's command line.
    return (
        any("_bootstrap.py work" in row[-1] for row in rows)
        or sum("_bootstrap.py template" in row[-1] for row in rows) > 1
    )


def holds(whole, part):
    """Whether `whole` has all that `part` has. It may have more fields."""
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    return all(holds(*pair) for pair in zip(whole, part, strict=True)) if isinstance(part, list) else whole == part


def files_holding(folder, array):
    """Names the files that hold the array's bytes, looking inside those that are zip archives."""

    def content(path):
        if not zipfile.is_zipfile(path):
            return path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))

    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [path.relative_to(folder).as_posix() for path in files if array.tobytes() in content(path)]


def serve(lockstep, backend, launcher="local", env=None):
    process = lockstep.start("serve", backend, "--port", 0, "--launcher", launcher, env=env)
    line = process.stdout.readline()
    assert "listening on grpc://127.0.0.1:" in line, process.stderr.read()
    return line.split()[-1]
