"""The `try_export` transform runs an export's script in a fresh process, as whoever deploys it will."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

from lockstep_services.engine_api.adapter import TransformJob, Unsupported


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    """The source is run.py, and the option `inputs` names a folder of .npz files beside it."""
    # The service's files are hard links, which ONNX refuses as external data.
    folder = Path(shutil.copytree(job.source.parent, "export")).absolute()
    bytecode = ["-X", f"pycache_prefix={sys.pycache_prefix}"] if sys.pycache_prefix else []
    paths = folder / job.source.name, folder / job.options["inputs"], job.folder
    command = [sys.executable, "-I", *bytecode, *map(str, paths)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode < 0:
        raise Unsupported(f"run.py was ended by {signal.Signals(-done.returncode).name}")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise Unsupported(f"run.py fails: {cause}")
    return "outputs", sorted(job.folder.iterdir())
