"""Closes the services' standard inputs in a forked child, since a service ends only when its input does."""

import contextlib
import os
import weakref
from typing import Any

_inputs: "weakref.WeakSet[Any]" = weakref.WeakSet()


def close_in_children(file: Any) -> None:
    _inputs.add(file)


def _close_inputs() -> None:
    for file in _inputs:
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), file.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_close_inputs)
