"""Declares the flags of `lockstep compress`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from lockstep._cli.flags import JsonFlag, panel_flag
from lockstep._config.specs import Request

_Paths = list[Path] | None


def compress(
    model: Annotated[
        str, Argument(metavar="MODEL", help="file.py:factory; or, but for --prune, any with an ONNX form.")
    ],
    request: Request,
    backends: Annotated[
        list[str] | None,
        Option("--backend", "-b", metavar="BACKEND", help="What to compile for. Default: onnxruntime."),
    ] = None,
    export: Annotated[
        Path | None, Option(metavar="PATH", help="A copy of the export: a folder, .tar.gz or .zip.")
    ] = None,
    prune: Annotated[bool, panel_flag("Tools", "Cut channels out.", "--prune")] = False,
    quantize: Annotated[bool, panel_flag("Tools", "To int8, as a QDQ ONNX file.", "--quantize")] = False,
    distill: Annotated[bool, panel_flag("Tools", "After each of those, learn from the original.", "--distill")] = False,
    gym: Annotated[bool, panel_flag("Tools", "Search each layer's density and scale.", "--gym")] = False,
    budget: Annotated[
        str | None, panel_flag("Tools", "Such as macs=50% (pruning's default) or size=4MB.", metavar="KIND=AMOUNT")
    ] = None,
    channel_multiple: Annotated[
        int | None, panel_flag("Tools", "Of pruned widths. Default: up to 16.", metavar="N")
    ] = None,
    calibration_data: Annotated[
        _Paths, panel_flag("Data", "Default: --train-data, or else part of --test-data.", metavar="PATH")
    ] = None,
    calibration_samples: Annotated[
        int | None, panel_flag("Data", "Drawn from it at random. Default: 64.", metavar="N")
    ] = None,
    train_data: Annotated[_Paths, panel_flag("Data", "For --distill. It needs no labels.", metavar="PATH")] = None,
    test_data: Annotated[
        _Paths, panel_flag("Data", "What stages are measured on, with --labels.", metavar="PATH")
    ] = None,
    validation_data: Annotated[
        _Paths, panel_flag("Data", "For --return-to-float. Default: a third of --test-data.", metavar="PATH")
    ] = None,
    calibration: Annotated[
        Literal["max", "percentile", "kl_divergence", "global_scale"] | None,
        panel_flag("Quantizing", "max, percentile (the default), kl_divergence or global_scale.", metavar="METHOD"),
    ] = None,
    percentile: Annotated[float | None, panel_flag("Quantizing", "Default: 99.999.", metavar="X")] = None,
    global_scale: Annotated[float | None, panel_flag("Quantizing", "Default: 8.", metavar="X")] = None,
    weight_scale: Annotated[
        Literal["per_channel", "per_tensor", "power2"] | None,
        panel_flag("Quantizing", "per_channel (the default), per_tensor or power2.", metavar="KIND"),
    ] = None,
    weight_bits: Annotated[
        int | None, panel_flag("Quantizing", "Default: 7, which cannot saturate.", metavar="N")
    ] = None,
    activation_bits: Annotated[int | None, panel_flag("Quantizing", "Default: 8.", metavar="N")] = None,
    skip_conv: Annotated[
        list[str] | None, panel_flag("Quantizing", "Left in float, or none. Default: 0.", metavar="NAME|INDEX,...")
    ] = None,
    skip_dense: Annotated[
        list[str] | None, panel_flag("Quantizing", "Left in float.", metavar="NAME|INDEX,...")
    ] = None,
    dynamic: Annotated[bool, panel_flag("Quantizing", "Dense layers only, with no calibration.", "--dynamic")] = False,
    attention: Annotated[bool, panel_flag("Quantizing", "Attention's two products too.", "--attention")] = False,
    return_to_float: Annotated[
        bool, panel_flag("Quantizing", "The most sensitive layers, until --max-drop is met.", "--return-to-float")
    ] = False,
    epochs: Annotated[int | None, panel_flag("Distilling", "After each tool. Default: 2.", metavar="N")] = None,
    train_batch_size: Annotated[int | None, panel_flag("Distilling", "Default: 32.", metavar="N")] = None,
    optimizer: Annotated[
        str | None, panel_flag("Distilling", "adam (the default), adamw, sgd or rmsprop.", metavar="NAME")
    ] = None,
    opt_config: Annotated[
        list[str] | None, panel_flag("Distilling", "A setting of the optimizer.", metavar="lr=1e-3")
    ] = None,
    max_drop: Annotated[
        str | None,
        panel_flag("Accuracy", "Exit 1 if top-1 is lower than the baseline's by more. Default: 5.", metavar="POINTS"),
    ] = None,
    max_error: Annotated[
        float | None, panel_flag("Gates", "Exit 1 above this rel_rms against the baseline.", metavar="X")
    ] = None,
    min_speedup: Annotated[float | None, panel_flag("Gates", "Exit 1 below this speed-up.", metavar="X")] = None,
    json: JsonFlag = False,
) -> int:
    """Prune, quantize and distill a model, measure each stage, then compile, time and export it."""
    given = dict(locals())
    from lockstep._cli.printing import Printer
    from lockstep._workflows.compress.workflow import compress_model

    printer = Printer(as_json=json)
    folder = compress_model(model, request, given, printer.json)
    assert folder.report.compression
    printer.terminal.show_compression(folder.report.compression, folder.report.cases)
    for case in folder.report.cases:
        printer.terminal.show_case(case, is_alone=len(folder.report.cases) == 1)
    return printer.end(folder, "report.html and export/" if folder.report.compression.export else "report.html")
