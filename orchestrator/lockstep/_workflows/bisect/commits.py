"""Lists a repository's commits between two revisions, and builds a wheel of each that the search asks for."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

from lockstep._base.cache import build_once, cache_root, fingerprint, is_built
from lockstep._base.errors import UsageError
from lockstep._base.progress import Progress
from lockstep._engines.backends import Backend, parse_backend
from lockstep._engines.discovery import family_of
from lockstep._workflows.bisect.search import NotBuilt

_LOG = "build.log"


# A hook that starts Lockstep sets these, which would point git, and so the build, at the user's own checkout.
_OF_A_CHECKOUT = (
    "GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE GIT_COMMON_DIR GIT_OBJECT_DIRECTORY GIT_ALTERNATE_OBJECT_DIRECTORIES "
    "GIT_IMPLICIT_WORK_TREE GIT_PREFIX GIT_GRAFT_FILE GIT_SHALLOW_FILE GIT_CONFIG"
)


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _OF_A_CHECKOUT.split()}


def _git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=_environment(), capture_output=True, check=False)
    except FileNotFoundError:
        raise UsageError("--repo needs git, which is not installed") from None
    if done.returncode:
        raise UsageError(f"git {arguments[0]}: {done.stderr.decode(errors='replace').strip() or 'it failed'}")
    return done.stdout.decode(errors="replace").strip()


def _run_build(command: str, copy: Path, log: Path) -> int:
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["/bin/sh", "-c", command],
            cwd=copy,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        return process.wait()
    finally:
        # Whatever it has left running would disturb the timing.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Commits:
    """Follows first parents, so a merged branch counts as its merge. The user's repository is only read."""

    def __init__(
        self, text: str, repository: str, command: str, scratch: Path, progress: Progress, *, keeps_failures: bool
    ) -> None:
        """`text` is the backend without its wheel. `keeps_failures` says not to try a failed build again."""
        self.engine, _, self._options = text.partition(":")
        self._repository, self._command, self._progress = repository, command, progress
        self._copy, self._keeps_failures = scratch / "repository", keeps_failures
        self._hashes: dict[str, str] = {}
        self.subjects: dict[str, str] = {}

    @property
    def names(self) -> list[str]:
        return [*self._hashes]

    @property
    def quick(self) -> list[str]:
        return self.names

    def _commit(self, revision: str) -> str:
        # A copy lacks the names that only the user's own checkout knows, such as its branches.
        source = Path(self._repository) if Path(self._repository).is_dir() else self._copy
        for name in (revision, f"origin/{revision}"):
            with contextlib.suppress(UsageError):
                return _git(source, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        raise UsageError(f"{self._repository} has no revision {revision!r}")

    def list_between(self, first: str, last: str) -> None:
        is_local = Path(self._repository).is_dir()
        with self._progress.step("Copying the repository"):
            sharing = ["--shared"] if is_local else []
            _git(Path(), "clone", "--quiet", "--no-checkout", *sharing, "--", self._repository, str(self._copy))
        if is_local:  # A submodule's address may be relative to that of the repository.
            with contextlib.suppress(UsageError):
                origin = _git(Path(self._repository), "remote", "get-url", "origin")
                _git(self._copy, "remote", "set-url", "origin", origin)
        start, end = self._commit(first), self._commit(last)
        if start == end or _git(self._copy, "rev-list", "--max-count=1", f"{end}..{start}"):
            raise UsageError(f"--from {first} must be an earlier commit in the history of --to {last}")
        listing = ["log", "--no-show-signature", "--abbrev=10", "--format=%H %h %s"]
        lines = [_git(self._copy, *listing, "--max-count=1", start)]
        lines += _git(self._copy, *listing, "--first-parent", "--reverse", f"{start}..{end}").split("\n")
        # The start may lie on a merged branch. The commits before that merge do not hold it.
        holding = {start, *_git(self._copy, "rev-list", "--ancestry-path", f"{start}..{end}").split()}
        for commit, name, subject in ([*line.split(" ", 2), ""][:3] for line in lines if line):
            if commit in holding:
                self._hashes[name], self.subjects[name] = commit, subject

    def _build(self, name: str, folder: Path) -> None:
        """Leaves the wheel in `folder`, or else only the log."""
        _git(self._copy, "checkout", "--quiet", "--force", "--detach", self._hashes[name])
        # What an earlier build has left could end up in this commit's wheel.
        _git(self._copy, "clean", "--quiet", "-ffdx")
        try:
            _git(self._copy, "submodule", "update", "--quiet", "--init", "--recursive", "--force")
            _git(self._copy, "submodule", "foreach", "--quiet", "--recursive", "git clean --quiet -ffdx")
        except UsageError as error:
            (folder / _LOG).write_text(str(error), encoding="utf-8")
            return
        before = {*self._copy.rglob("*.whl")}
        with self._progress.step(f"Building {name}"):
            code = _run_build(self._command, self._copy, folder / _LOG)
        made = {*self._copy.rglob("*.whl")} - before
        made = {path for path in made if path.parent.name == "dist"} or made
        if not code and len(made) == 1:
            shutil.copy(made.pop(), folder)
        elif not code:
            found = f"{len(made)} wheels, so have it keep only the engine's" if made else "no new .whl file in the copy"
            raise UsageError(f"--build succeeds at {name}, but leaves {found}")

    @functools.cache  # noqa: B019  (It lives as long as the command.)
    def _wheel(self, name: str) -> Path:
        folder = cache_root() / "models" / f"commit-{self._hashes[name][:16]}-{fingerprint(self._command)}"
        if is_built(folder) and not self._keeps_failures and not any(folder.glob("*.whl")):
            shutil.rmtree(folder)
        build_once(folder, functools.partial(self._build, name))
        if not (wheel := next(folder.glob("*.whl"), None)):
            last = (folder / _LOG).read_text(errors="replace").strip().rpartition("\n")[2]
            raise NotBuilt(name, f"it does not build: {last[:200] or 'the command fails'} (see {folder / _LOG})")
        return wheel

    def backend(self, name: str, *, stock: bool = False) -> Backend:
        options = [f"wheel='{self._wheel(name)}'", "stock" if stock else self._options]
        engine = family_of(self.engine) if stock else self.engine
        try:
            found = parse_backend(f"{engine}:{','.join(filter(None, options))}")
        except UsageError as error:
            raise NotBuilt(name, str(error)) from error
        return replace(found, label=f"{engine}@{name}{'-stock' if stock else ''}")
