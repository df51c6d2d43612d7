"""Turns the arguments of a Python call into the request that a command would make."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep._api.memory_data import saved_data
from lockstep._api.memory_models import named_inputs, saved_model
from lockstep._base.cache import scratch_folder
from lockstep._base.errors import UsageError
from lockstep._config.options import Origin
from lockstep._config.specs import Request
from lockstep._schema.report import Report

IN_MEMORY = "(in memory)"


def request_of(options: Mapping[str, Any]) -> Request:
    if options.get("save_outputs") and not options.get("out"):
        raise UsageError("save_outputs needs `out`, the folder to save them in")
    if options.get("resume") and not options.get("out"):
        raise UsageError("resume needs `out`, the folder of the earlier run")
    return Request({key: value for key, value in options.items() if key != "resume"}, Origin(prefix=""))


@dataclass(frozen=True)
class Call:
    model: str
    request: Request
    # This holds what was given in memory, and is removed when the call ends.
    scratch: Path

    @property
    def request_with_folder(self) -> Request:
        """Serves the commands that always write a folder, which a call is to leave only if it names one."""
        return self.request.with_options(out=self.request.given.get("out") or self.scratch / "out")

    def tidy(self, report: Report) -> None:
        """Takes out of the report what would not repeat the call: the command line, and files that will be gone."""
        report.command = []
        for case in report.cases:
            case.model = IN_MEMORY if str(self.scratch) in case.model else case.model
            if any(str(self.scratch) in word for word in (*case.locate_command, *case.layers_command)):
                case.locate_command, case.layers_command = [], []


@contextlib.contextmanager
def call_with(model: Any, options: Mapping[str, Any]) -> Iterator[Call]:
    options = dict(options)
    example = options.pop("example_inputs", None)
    options |= {"inputs": named_inputs(model, options["inputs"])} if "inputs" in options else {}
    with scratch_folder() as scratch:
        request = request_of(saved_data(options, scratch))
        (scratch / "model").mkdir()
        try:
            source = saved_model(model, scratch / "model", example, options.get("inputs"), options.get("batch_size"))
            yield Call(source, request, scratch)
        except UsageError as error:
            # The files will be gone, and the user has never seen them.
            error.args = (str(error).replace(f"{scratch}/model/", "").replace(f"{scratch}/", ""),)
            raise
