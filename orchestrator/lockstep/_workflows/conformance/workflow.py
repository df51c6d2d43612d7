"""Runs ONNX's node tests on some backends, judges the results and saves them."""

from collections.abc import Sequence
from pathlib import Path

import onnx

from lockstep._base.errors import UsageError, exit_code_of
from lockstep._base.progress import Progress
from lockstep._config.specs import CaseSpec, Request
from lockstep._engines.backends import default_backends, on_device
from lockstep._output.folders import check_files, publishing
from lockstep._output.reports import UNFINISHED, output_folder
from lockstep._render import conformance as tables
from lockstep._schema.conformance import Conformance, TestedBackend, TestResults
from lockstep._schema.files import command_words, report_json
from lockstep._schema.verdicts import judge
from lockstep._workflows.conformance.node_tests import ATOL, RTOL, node_tests
from lockstep._workflows.conformance.scheduling import ConformanceRun

_FILES = ("conformance.json", "conformance.md")


def _save(found: Conformance, folder: Path) -> None:
    with publishing(folder) as staging:
        for name, text in zip(_FILES, (report_json(found), tables.to_markdown(found)), strict=True):
            staging.write(name, text)


def run_conformance(request: Request, operators: Sequence[str], *, regressions_only: bool) -> tuple[Conformance, Path]:
    """Returns the results, and the folder that holds them."""
    spec, settings = request.applied_to(CaseSpec()), request.settings
    backends = on_device(spec.backends or default_backends(spec.timing.device), spec.timing.device)
    if any(backend.model or backend.trials for backend in backends):
        raise UsageError("conformance brings its own models and tunes nothing: drop the options model and trials")
    engines = [backend.engine.name for backend in backends if backend.engine]
    needs_a_pair = "--regressions compares versions or options of one engine: name two of them with -b"
    if regressions_only and len(set(engines)) == len(backends):
        raise UsageError(needs_a_pair)
    tests = node_tests([name.strip() for text in operators for name in text.split(",")])
    found = Conformance(
        onnx_version=onnx.__version__,
        rtol=RTOL,
        atol=ATOL,
        command=command_words(),
        backends=[
            TestedBackend(label=b.label, backend=b.text, engine=b.engine.name if b.engine else None) for b in backends
        ],
        cases=[TestResults(name=test.name, operator=test.operator) for test in tests],
    )
    folder = output_folder(settings.out)
    check_files(folder, _FILES)
    try:
        ConformanceRun(found, tests, spec.timing).run(backends, settings, Progress())
        # What runs at an address is known only now.
        if regressions_only and not found.pairs() and not any(backend.unavailable for backend in found.backends):
            raise UsageError(needs_a_pair)
        found.add_up()
        diagnostics = found.diagnostics(regressions_only=regressions_only, backends_named=bool(spec.backends))
        found.exit_code = judge(diagnostics).exit_code
    except BaseException as error:
        found.add_up()
        found.exit_code = exit_code_of(error)
        if any(case.results for case in found.cases) or any(backend.unavailable for backend in found.backends):
            _save(found, place := folder / UNFINISHED if (folder / _FILES[0]).exists() else folder)
            error.add_note(f"The results so far are in {place}.")
        raise
    _save(found, folder)
    return found, folder
