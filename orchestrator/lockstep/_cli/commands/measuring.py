"""Declares the commands that time a model and cross-check its outputs."""

from typing import Annotated

from typer import Argument, Option

from lockstep._cli.flags import JsonFlag, ModelArgument, VerboseFlag, with_options
from lockstep._config.scenarios import GENERATE, THROUGHPUT
from lockstep._config.specs import Request

_GENERATE_KEYS = (
    "backends", "prompt", "prompt_tokens", "new_tokens", "batch_size", "tokenizer", "seed", "tolerance", "strict",
    "quick",
    "warmup", "iterations", "max_time", "threads", "device", "max_slowdown", "max_memory_rise", "max_load_rise",
    "launcher", "timeout", "out", "save_outputs", "profile",
)  # fmt: skip


def _run_one(model: str, request: Request, *, as_json: bool, verbose: bool) -> int:
    from lockstep._workflows.head_start import head_start

    with head_start(model, request) as pool:
        from lockstep._cli.printing import run_and_print
        from lockstep._workflows.run import Plan, case_for, without_needless_checks

        spec = case_for(model, request)
        plan = Plan([spec if as_json else without_needless_checks(spec, request.settings)], request.settings, pool=pool)
        return run_and_print(plan, as_json=as_json, verbose=verbose)


@with_options()
def run(model: ModelArgument, request: Request, json: JsonFlag = False, verbose: VerboseFlag = False) -> int:
    """Time one model on several backends, and cross-check their outputs."""
    return _run_one(model, request, as_json=json, verbose=verbose)


@with_options()
def throughput(model: ModelArgument, request: Request, json: JsonFlag = False, verbose: VerboseFlag = False) -> int:
    """Find the most samples a second that each backend can serve, and cross-check its outputs under load."""
    return _run_one(model, request.with_options(scenario=THROUGHPUT), as_json=json, verbose=verbose)


@with_options(*_GENERATE_KEYS)
def generate(
    model: Annotated[str, Argument(metavar="MODEL", help="hf:OWNER/NAME, or a folder with such a checkpoint.")],
    request: Request,
    json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> int:
    """Time a language model's greedy decoding, and cross-check the logits of every step."""
    return _run_one(model, request.with_options(scenario=GENERATE), as_json=json, verbose=verbose)


@with_options()
def suite(
    name: Annotated[str, Argument(metavar="NAME|FILE", help="ops, kernels, default, full or a TOML file.")],
    request: Request,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run the cases on this Dask cluster.")] = None,
    resume: Annotated[bool, Option("--resume", help="Keep the cases that are finished in --out.")] = False,
    json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> int:
    """Run many cases into one report. Flags override the suite's settings."""
    from lockstep._base.progress import Progress
    from lockstep._cli.printing import run_and_print
    from lockstep._workflows.suite.planning import plan_suite

    return run_and_print(plan_suite(name, request, Progress(), scheduler, resume=resume), as_json=json, verbose=verbose)
