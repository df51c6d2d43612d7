"""The flags that every command that runs a model shares."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option


class LauncherName(enum.StrEnum):
    docker = "docker"
    local = "local"


LauncherFlag = Annotated[LauncherName | None, Option(help="Default: docker where it answers, and else local.")]
OutFlag = Annotated[Path | None, Option(metavar="DIR", help="Default: a new folder in lockstep-results/.")]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON in place of the table.")]


def panel_flag(panel: str, help_text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=help_text, rich_help_panel=panel, show_default=False, **settings)


@dataclasses.dataclass(frozen=True)
class RunFlags:
    backend: Annotated[
        list[str] | None,
        Option(
            "--backend",
            "-b",
            metavar="BACKEND",
            help="Such as tvm:stock. The first is the reference. Default: all four.",
        ),
    ] = None
    weights: Annotated[
        Path | None, panel_flag("Model", "A .pth or .safetensors file, for file.py:factory.", metavar="FILE")
    ] = None
    output_name: Annotated[
        list[str] | None, panel_flag("Model", "Only this output, or inner tensor.", metavar="NAME")
    ] = None
    inputs: Annotated[
        list[Path] | None,
        panel_flag("Inputs", "Tensors, images or text. Default: three generated sets.", metavar="PATH"),
    ] = None
    expected: Annotated[Path | None, panel_flag("Inputs", "Outputs, as the reference.", metavar="FILE")] = None
    rng: Annotated[
        list[str] | None, panel_flag("Inputs", "A generated input's distribution.", metavar="NAME:normal(0,2)")
    ] = None
    tokenizer: Annotated[Path | None, panel_flag("Inputs", "Default: the one beside the model.", metavar="PATH")] = None
    encoding: Annotated[
        str | None, panel_flag("Inputs", "Of text, labels and classes. Default: detected.", metavar="NAME")
    ] = None
    resize: Annotated[str | None, panel_flag("Images", "The shorter side, or both.", metavar="N|HxW")] = None
    crop: Annotated[str | None, panel_flag("Images", "From the centre.", metavar="N|HxW")] = None
    mean: Annotated[str | None, panel_flag("Images", "Taken off each channel.", metavar="X[,X,X]")] = None
    std: Annotated[str | None, panel_flag("Images", "Divides each channel.", metavar="X[,X,X]")] = None
    white: Annotated[
        float | None,
        panel_flag("Images", "A white pixel's value. Default: 1, or 255 if --mean or --std is above 1.", metavar="X"),
    ] = None
    channel_order: Annotated[Literal["rgb", "bgr"] | None, panel_flag("Images", "Default: rgb.")] = None
    labels: Annotated[
        Path | None, panel_flag("Accuracy", "Class folders, a list, .npz, .npy or IDX.", metavar="PATH")
    ] = None
    classes: Annotated[
        Path | None, panel_flag("Accuracy", "Class names in the model's order, or numbered.", metavar="FILE")
    ] = None
    metric: Annotated[str | None, panel_flag("Accuracy", "In place of top-1.", metavar="FILE.py:FUNCTION")] = None
    min_accuracy: Annotated[
        str | None, panel_flag("Accuracy", "Exit 1 below this top-1: 76% or 0.76.", metavar="X")
    ] = None
    max_drop: Annotated[
        str | None,
        panel_flag("Accuracy", "Exit 1 if top-1 is lower than the first backend's by more.", metavar="POINTS"),
    ] = None
    shape: Annotated[list[str] | None, panel_flag("Inputs", "An input's shape.", metavar="NAME=1x128")] = None
    dim: Annotated[list[str] | None, panel_flag("Inputs", "A symbolic dimension's size.", metavar="NAME=N")] = None
    batch_size: Annotated[
        int | None, panel_flag("Inputs", "The symbolic batch dimension's size.", min=1, metavar="N")
    ] = None
    seed: Annotated[int | None, panel_flag("Inputs", "For generated inputs. Default: 0.", min=0, metavar="N")] = None
    warmup: Annotated[
        int | None, panel_flag("Timing", "Calls before timing. Default: until steady.", min=0, metavar="N")
    ] = None
    iterations: Annotated[
        int | None, panel_flag("Timing", "Timed calls. Default: until within 2%.", min=1, metavar="N")
    ] = None
    max_time: Annotated[float | None, panel_flag("Timing", "Timing for each case. Default: 15.", metavar="SECONDS")] = (
        None
    )
    timeout: Annotated[
        float, panel_flag("Timing", "For any one step of a backend. Default: 900.", metavar="SECONDS")
    ] = 900.0
    threads: Annotated[
        int | None, panel_flag("Timing", "For every backend. Default: one a core.", min=1, max=4096, metavar="N")
    ] = None
    device: Annotated[str | None, panel_flag("Timing", "cpu (the default), cuda or cuda:N.", metavar="DEVICE")] = None
    tolerance: Annotated[
        list[str] | None, panel_flag("Gates", "The largest rel_rms that agrees.", metavar="[OUTPUT=]X")
    ] = None
    unordered: Annotated[list[str] | None, panel_flag("Gates", "Accept its rows in any order.", metavar="OUTPUT")] = (
        None
    )
    max_slowdown: Annotated[
        float | None, panel_flag("Gates", "Exit 1 if a backend is slower than the first by more.", metavar="PERCENT")
    ] = None
    launcher: LauncherFlag = None
    out: OutFlag = None
    save_outputs: Annotated[bool, Option("--save-outputs", help="Save each backend's outputs as an .npz file.")] = False
    profile: Annotated[bool, Option("--profile", help="Also give the time per operator.")] = False
    export: Annotated[
        Path | None, Option(metavar="DIR", help="Save what each backend timed, with a script that runs it.")
    ] = None
    json: JsonFlag = False


def with_run_flags(command: Callable[..., int]) -> Callable[..., int]:
    """Shows Typer the fields of RunFlags in place of the command's `flags` argument. Its own arguments win."""
    own = {name: parameter for name, parameter in inspect.signature(command).parameters.items() if name != "flags"}
    shared = {name: parameter for name, parameter in inspect.signature(RunFlags).parameters.items() if name not in own}
    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in (own | shared).values()]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> int:
        return command(flags=RunFlags(**{name: arguments.pop(name) for name in shared}), **arguments)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
