"""Names the scenarios, and declares the options that belong to one alone. Their code is in `_runner/scenarios`."""

from dataclasses import dataclass

from lockstep._base.errors import UsageError
from lockstep._config.options import Spec, option
from lockstep._config.values import amount, matching, whole

LATENCY, THROUGHPUT, GENERATE = SCENARIO_NAMES = ("latency", "throughput", "generate")
# Only `profile` has this one.
NEW_BATCHES = "new_batches"
_ANY_TEXT = matching(r"(?s)[^\ud800-\udfff]*", "text in UTF-8")


@dataclass(frozen=True)
class LoadSpec(Spec):
    """Says how the scenario `throughput` puts a model under load."""

    max_latency_ms: float | None = option(
        None,
        amount(zero_allowed=False),
        "The limit on p99, for requests that arrive at random. Default: the queue is always full.",
        "MS",
        key="max_latency",
        command=THROUGHPUT,
    )
    instances: int | None = option(
        None, whole(1, 4096), "Copies of the model that run at once. Default: searched.", "N", command=THROUGHPUT
    )


@dataclass(frozen=True)
class GenerationSpec(Spec):
    """Says what the scenario `generate` reads and writes."""

    prompt: str | None = option(None, _ANY_TEXT, "The text to go on from.", "TEXT", command=GENERATE)
    prompt_tokens: int | None = option(
        None, whole(1), "The length of a built-in prompt. Default: 32.", "N", command=GENERATE
    )
    new_tokens: int | None = option(None, whole(2), "The tokens to generate. Default: 32.", "N", command=GENERATE)

    def __post_init__(self) -> None:
        if self.prompt is not None and self.prompt_tokens:
            raise UsageError("give --prompt or --prompt-tokens, and not both")
