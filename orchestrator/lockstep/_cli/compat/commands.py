"""Declares the commands that take the flags of MegEngine's and MMDeploy's own tools."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from lockstep._cli.flags import JsonFlag
from lockstep._config.specs import Request


class _Greedy(TyperCommand):
    """Those tools let a flag take all the words after it, and Typer wants it said again before each."""

    greedy: tuple[str, ...] = ()

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelt_out: list[str] = []
        flag = ""
        for word in args:
            if word.startswith("-"):
                flag = word if word in self.greedy else ""
            elif flag and spelt_out[-1] != flag:
                spelt_out.append(flag)
            spelt_out.append(word)
        return super().parse_args(ctx, spelt_out)


class LoadAndRunCommand(_Greedy):
    greedy = ("--output-name",)


class ProfileCommand(_Greedy):
    greedy = ("--model", "--img-ext", "--cfg-options")


def _switch(name: str, help_text: str) -> Any:
    return Option(f"--{name}", help=help_text, rich_help_panel="MegEngine")


def _path(help_text: str, metavar: str = "FILE") -> Any:
    return Option(help=help_text, metavar=metavar, rich_help_panel="MegEngine")


def load_and_run(
    net: Annotated[str, Argument(metavar="NET", help="A .mge file, or any model that run takes.")],
    request: Request,
    device: Annotated[
        str | None,
        Option(
            "--device",
            "-d",
            help="cpux, cpuN, multithreadN:0, gpux or gpuN. A .mge file that was dumped for a device keeps it.",
        ),
    ] = None,
    iterations: Annotated[int, Option("--iter", "--iterations", min=1, metavar="N", help="Timed calls.")] = 1,
    warmup: Annotated[int, Option("--warm-up", "--warmup", min=0, metavar="N", help="Calls before those.")] = 0,
    batch_size: Annotated[
        int | None,
        Option(
            "--batchsize",
            "--batch-size",
            min=1,
            metavar="N",
            help="Every input's first size. Loaded rows are repeated, so give a multiple of their number.",
        ),
    ] = None,
    input_desc: Annotated[str | None, Option(metavar="NAME:1,3,224,224;...", help="The inputs' shapes.")] = None,
    load_input_data: Annotated[Path | None, Option(metavar="FILE", help="A pickled array, or dict of them.")] = None,
    calc_output_rms: Annotated[bool, Option("--calc-output-rms", help="Print each output's RMS.")] = False,
    log: Annotated[Path | None, Option(metavar="FILE", help="Add the lines to this file too.")] = None,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Also print the inputs, options and packages.")] = False,
    profile: Annotated[Path | None, _path("Write MegEngine's own profile here.")] = None,
    fast_run: Annotated[bool, _switch("fast-run", "Time each algorithm, and keep the best.")] = False,
    reproducible: Annotated[bool, _switch("reproducible", "Only algorithms that repeat exactly.")] = False,
    optimize_for_inference: Annotated[bool, _switch("optimize-for-inference", "Needed for --enable-*.")] = False,
    io16xc32: Annotated[bool, _switch("enable-io16xc32", "float16 tensors, float32 arithmetic.")] = False,
    ioc16: Annotated[bool, _switch("enable-ioc16", "float16 tensors and arithmetic.")] = False,
    hwcd4: Annotated[bool, _switch("enable-hwcd4", "A layout for OpenCL.")] = False,
    nchw4: Annotated[bool, _switch("enable-nchw4", "A layout for NVIDIA GPUs.")] = False,
    nchw88: Annotated[bool, _switch("enable-nchw88", "A layout for x86.")] = False,
    nchw44: Annotated[bool, _switch("enable-nchw44", "A layout for Arm.")] = False,
    nchw44_dot: Annotated[bool, _switch("enable-nchw44-dot", "A layout for Arm's dot product.")] = False,
    nchw32: Annotated[bool, _switch("enable-nchw32", "A layout for Tensor Cores.")] = False,
    chwn4: Annotated[bool, _switch("enable-chwn4", "Another for Tensor Cores.")] = False,
    fuse_conv_bias_nonlinearity: Annotated[
        bool, _switch("enable-fuse-conv-bias-nonlinearity", "Fuse convolutions with what follows.")
    ] = False,
    fuse_conv_bias_with_z: Annotated[bool, _switch("enable-fuse-conv-bias-with-z", "And with a residual.")] = False,
    weight_preprocess: Annotated[bool, _switch("weight-preprocess", "Pack weights once.")] = False,
    embed_input: Annotated[bool, _switch("embed-input", "Make the inputs part of the graph.")] = False,
    focused_nvprof: Annotated[bool, _switch("focused-nvprof", "Mark one run for nvprof.")] = False,
    dump_cpp_model: Annotated[Path | None, _path("Write the graph here. Implies --embed-input.")] = None,
    get_static_mem_info: Annotated[Path | None, _path("Write the static memory plan here.", "DIR")] = None,
    custom_op_lib: Annotated[Path | None, _path("A shared library of custom operators.")] = None,
    json: JsonFlag = False,
) -> int:
    """Run a model as MegEngine's load_network_and_run does."""
    given = {name.replace("_", "-"): value for name, value in locals().items()}
    from lockstep._cli.compat.megengine_tool import Printing, run_as_megengines_tool

    request = request.with_options(device=device, iterations=iterations, warmup=warmup, batch_size=batch_size)
    return run_as_megengines_tool(
        net, request, given, input_desc, load_input_data, Printing(calc_output_rms, verbose, log, json)
    )


def profile(
    paths: Annotated[list[Path], Argument(metavar="[DEPLOY_CFG MODEL_CFG] IMAGE_DIR")],
    model: Annotated[
        list[str],
        Option(
            metavar="FILE...",
            help="Any model that run takes. Several are timed one by one. Data and text files are ignored.",
        ),
    ],
    request: Request,
    shapes: Annotated[
        str | None, Option("--shape", metavar="HxW", help="Default: the deploy config's, or the model's.")
    ] = None,
    warmup: Annotated[int, Option(min=0, metavar="N", help="Batches before timing.")] = 10,
    iterations: Annotated[int, Option("--num-iter", "--iterations", min=1, metavar="N", help="Timed batches.")] = 100,
    img_ext: Annotated[list[str] | None, Option(metavar="EXT...", help="Default: those of common images.")] = None,
    cfg_options: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUE...",
            help="Override the model config. A key that is not read is an error, which names the right one.",
        ),
    ] = None,
    json: JsonFlag = False,
) -> int:
    """Time a model on a folder of images, as MMDeploy's profiler does."""
    from lockstep._cli.compat.mmdeploy_profiler import run_as_mmdeploys_profiler

    request = request.with_options(warmup=warmup, iterations=iterations)
    return run_as_mmdeploys_profiler(paths, model, request, shapes, img_ext or [], cfg_options or [], as_json=json)
