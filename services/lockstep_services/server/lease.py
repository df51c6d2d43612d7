"""A lease gives one client at a time the service, its blobs and its workers."""

import hashlib
import os
import re
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lockstep_common.cache_entries import CacheLock, trim
from lockstep_services.server.templates import Templates
from lockstep_services.server.worker_process import WorkerProcess

LEASE_SECONDS = 20.0
_SHA256 = re.compile("[0-9a-f]{64}")


class NotFound(LookupError):
    """Signals that the lease, blob or session that a call names does not exist."""


class HeldLease:
    """Holds the blobs and workers that a client owns while it has the lease."""

    def __init__(self, scratch: Path) -> None:
        self.id = secrets.token_hex(16)
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        self.blobs = self.folder / "blobs"
        self.blobs.mkdir()
        self.renewed = time.monotonic()
        # This is held while a worker runs, so that a client's own calls cannot disturb each other's timing.
        self.worker_lock = threading.Lock()
        self._workers: dict[str, WorkerProcess] = {}
        self._ended = False
        self.has_cached = False

    def store(self, chunks: Iterable[bytes], expected_sha256: str) -> str:
        """Saves an upload as a blob, and returns its hash."""
        digest = hashlib.sha256()
        with tempfile.NamedTemporaryFile(dir=self.folder) as file, ThreadPoolExecutor(1) as hasher:
            # Hashing takes as long as receiving and writing, so it runs beside them.
            hashing = hasher.submit(digest.update, b"")
            for chunk in chunks:
                file.write(chunk)
                hashing.result()
                hashing = hasher.submit(digest.update, chunk)
                self.renewed = time.monotonic()
            file.flush()
            hashing.result()
            sha256 = digest.hexdigest()
            if expected_sha256 and expected_sha256 != sha256:
                raise ValueError(f"the upload has the SHA-256 {sha256}, not {expected_sha256}")
            if not (self.blobs / sha256).exists():
                os.link(file.name, self.blobs / sha256)
        return sha256

    def store_file(self, path: Path, sha256: str) -> None:
        """Has the kernel copy a file. With a link, a file that is saved again during the run would change the model."""
        if not _SHA256.fullmatch(sha256):
            raise ValueError("a path needs its sha256")
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:
            shutil.copyfile(path, file.name)
            if not (self.blobs / sha256).exists():
                os.link(file.name, self.blobs / sha256)

    def blob(self, sha256: str) -> Path:
        if not _SHA256.fullmatch(sha256) or not (self.blobs / sha256).exists():
            raise NotFound(f"no blob {sha256[:64]!r} in this lease: upload it first")
        return self.blobs / sha256

    def add_session(self, worker: WorkerProcess, name: str = "") -> str:
        """Registers a worker under `name` or a random one, and returns the session's name."""
        session = name or secrets.token_hex(8)
        self.end_session(session)
        self._workers[session] = worker
        if self._ended:
            self.end_session(session)
            raise NotFound("the lease has ended")
        return session

    def worker(self, session: str) -> WorkerProcess:
        try:
            return self._workers[session]
        except KeyError:
            raise NotFound(f"no session {session[:64]!r} in this lease: prepare the model first") from None

    def shared_worker(self, session: str, setup: object) -> WorkerProcess | None:
        """Returns the session's worker if it is alive and was started with the same setup."""
        worker = self._workers.get(session)
        return worker if worker and worker.is_alive and worker.shared_setup == setup else None

    def end_session(self, session: str) -> None:
        if worker := self._workers.pop(session, None):
            worker.end()

    def end(self) -> None:
        self._ended = True
        for session in list(self._workers):
            self.end_session(session)
        shutil.rmtree(self.folder, ignore_errors=True)


class LeaseManager:
    """Grants, renews and ends the service's one lease."""

    def __init__(self, scratch: Path, cache: Path, templates: Templates) -> None:
        self._templates = templates
        self._scratch, self._cache, self._cache_lock = scratch, cache, CacheLock()
        self._lock = threading.RLock()
        self._lease: HeldLease | None = None
        self.ever_taken = False

    @property
    def held(self) -> bool:
        return self._lease is not None

    def take(self) -> HeldLease | None:
        """Returns a new lease, or None while another client holds one."""
        with self._lock:
            if self._lease:
                return None
            self._lease = HeldLease(self._scratch)
            self._cache_lock.enter(self._cache)
            self.ever_taken = True
            return self._lease

    def renew(self, lease_id: str) -> HeldLease:
        with self._lock:
            if not self._lease or not secrets.compare_digest(self._lease.id.encode(), lease_id.encode()):
                raise NotFound(f"no such lease: one ends when no call names it for {LEASE_SECONDS:.0f} s")
            self._lease.renewed = time.monotonic()
            return self._lease

    def end_if_expired(self) -> None:
        with self._lock:
            if self._lease and time.monotonic() - self._lease.renewed > LEASE_SECONDS:
                self.end()

    def end(self) -> None:
        with self._lock:
            if self._lease:
                self._lease.end()
                self._templates.end(keeps_preloaded=True)
                self._cache_lock.leave(self._trim_cache if self._lease.has_cached else lambda: None)
            self._lease = None

    def _trim_cache(self) -> None:
        # Workers that were killed leave these behind.
        for partial in [*self._cache.glob("compiled/**/partial-*")]:
            shutil.rmtree(partial, ignore_errors=True)
        trim(self._cache / "compiled")
