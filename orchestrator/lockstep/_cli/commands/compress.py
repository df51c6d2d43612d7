"""Declares `lockstep compress`."""

from collections.abc import Mapping
from typing import Annotated, Any

from typer import Argument

from lockstep._cli.flags import JsonFlag, VerboseFlag, with_options
from lockstep._config.compression import CompressFlags, Distillation, Pruning, Quantization
from lockstep._config.specs import Request


@with_options(more=(CompressFlags, Pruning, Quantization, Distillation))
def compress(
    model: Annotated[
        str, Argument(metavar="MODEL", help="file.py:factory; or, but for --prune, any with an ONNX form.")
    ],
    request: Request,
    given: Mapping[str, Any],
    json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> int:
    """Prune, quantize and distill a model, measure each stage, then compile, time and export it."""
    from lockstep._cli.printing import Printer
    from lockstep._workflows.compress.workflow import compress_model

    printer = Printer(as_json=json, verbose=verbose)
    folder = compress_model(model, request, given, printer.json)
    assert folder.report.compression
    printer.terminal.show_compression(folder.report.compression, folder.report.cases)
    for case in folder.report.cases:
        printer.terminal.show_case(case, is_alone=len(folder.report.cases) == 1)
    return printer.end(folder, "report.html and export/" if folder.report.compression.export else "report.html")
