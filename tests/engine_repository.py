"""Makes a git repository that holds the example engine, with faults planted in chosen commits."""

import shlex
import shutil
import subprocess
import sys

from support import ROOT

# This builds the example's wheel with no installer, and adds a line to a log.
_BUILD = """import pathlib, sys, zipfile
with open(sys.argv[1], "a") as log:
    print(pathlib.Path("number").read_text(), file=log)
compile(pathlib.Path("adapter.py").read_text(), "adapter.py", "exec")
pathlib.Path("dist").mkdir()
with zipfile.ZipFile("dist/lockstep_reference-0.1.0-py3-none-any.whl", "w") as wheel:
    for name in ("__init__.py", "adapter.py", "engine.toml", "number"):
        wheel.write(name, f"lockstep_reference/{name}")
    points = "[lockstep.engines]\\nreference = lockstep_reference\\n"
    wheel.writestr("lockstep_reference-0.1.0.dist-info/entry_points.txt", points)
"""
WRONG = "self._evaluator.run(None, self._inputs)", "[1.5 * x for x in self._evaluator.run(None, self._inputs)]"
GREEDY = "self.build = ", "self.ballast = b'x' * (40 << 20)\n        self.build = "
SLOW_TO_LOAD = "self.build = ", "__import__('time').sleep(0.1)\n        self.build = "


def git(folder, *arguments):
    person = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *person, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def build_command(log):
    return shlex.join([sys.executable, "build.py", str(log)])


def make_repository(folder, count, faults, broken=()):
    """`faults` gives, by commit, a text in the adapter and what replaces it from there on. Returns the commits."""
    shutil.copytree(ROOT / "examples/engines/reference", folder, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "build.py").write_text(_BUILD)
    git(folder, "init", "--quiet", "--initial-branch=main")
    adapter = (folder / "adapter.py").read_text()
    for number in range(count):
        if number in faults:
            assert faults[number][0] in adapter
            adapter = adapter.replace(*faults[number])
        (folder / "adapter.py").write_text(adapter + "def (" * (number in broken))
        (folder / "number").write_text(str(number))
        git(folder, "add", "--all")
        git(folder, "commit", "--quiet", f"--message=Change {number}")
    return git(folder, "log", "--reverse", "--format=%H").split()
