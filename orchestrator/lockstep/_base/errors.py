"""Defines the kinds of trouble that Lockstep expects, and their exit codes."""

import difflib
import errno
from collections.abc import Iterable
from typing import Literal, TypeGuard

Status = Literal["ok", "unsupported", "unavailable", "error", "crashed", "timeout"]
# The engine's optimiser broke on the model, or the engine has no build for this platform.
FailureCause = Literal["optimiser", "platform"]

OK, FINDING, BAD_USAGE, NO_RESULT, OWN_FAILURE = range(5)
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.ENAMETOOLONG)


class Interrupted(BaseException):
    """Reports that a signal has ended the run."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("interrupted")
        self.signal_number = signal_number


class UsageError(Exception):
    """Reports bad flags or input. The message names the cause and the way out."""


class BackendFailure(Exception):
    """Reports that one backend gives no result. The others carry on."""

    def __init__(self, status: Status, message: str, details: str = "", cause: FailureCause | None = None) -> None:
        super().__init__(message)
        self.status: Status = status
        self.message = message
        self.details = details
        self.cause = cause

    def during(self, task: str) -> "BackendFailure":
        """Returns the same failure, with a message that starts with what was being done."""
        return BackendFailure(self.status, f"{task}: {self.message}", self.details, self.cause)

    def placed(self, place: str) -> "BackendFailure":
        """Returns the same failure, with a message that says where it happened."""
        return BackendFailure(self.status, f"{self.message} ({place})", self.details, self.cause)


def _is_the_disks(error: BaseException) -> TypeGuard[OSError]:
    return isinstance(error, OSError) and error.errno in _DISK_ERRORS


def is_disk_full(error: BaseException) -> bool:
    return any(getattr(one, "errno", None) in (errno.ENOSPC, errno.EDQUOT) for one in (error, error.__cause__))


def describe(error: BaseException) -> str:
    if not _is_the_disks(error):
        return str(error) or type(error).__name__
    where = error.filename or "a file in the cache or the temporary folder"
    return f"cannot use {where}: {error.strerror}. LOCKSTEP_CACHE and TMPDIR move Lockstep's own files"


def exit_code_of(error: BaseException) -> int:
    if isinstance(error, Interrupted):
        return 128 + error.signal_number
    if isinstance(error, UsageError) or _is_the_disks(error):
        return BAD_USAGE
    return NO_RESULT if isinstance(error, BackendFailure) else OWN_FAILURE


def choices(given: str, known: Iterable[str]) -> str:
    """Returns the end of a message about an unknown name."""
    names = list(known)
    if close := difflib.get_close_matches(given, names, n=1):
        return f"did you mean {close[0]!r}?"
    return f"there are: {', '.join(names[:20])}" if names else "there are none"
