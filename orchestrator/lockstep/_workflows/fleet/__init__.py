"""Runs work on a Dask cluster."""

import importlib.util

from lockstep._base.errors import UsageError

if not importlib.util.find_spec("distributed"):
    raise UsageError("--scheduler needs Dask: pip install 'lockstep-bench[fleet]'")
