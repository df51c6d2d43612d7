"""Defines what a report says of a backend's speed."""

from typing import Any, Literal

from pydantic import Field

from lockstep._schema.record import Positive, Record


class Call(Record):
    duration_ms: float = Field(description="It includes copying the inputs in and the outputs out.")
    output_rms: list[float | None] = Field(description="The RMS of each output.")


class Round(Record):
    process: int = Field(description="The number of the worker process that ran the round.")
    calls_per_sample: int = Field(description="The calls that were timed together.")
    samples_ms: list[Positive] = Field(min_length=1, description="The time per call in each sample.")
    calls: list[Call] = Field(
        default=[], exclude_if=lambda calls: not calls, description="From load-and-run, one for each sample."
    )
    latencies_ms: list[float] = Field(
        default=[],
        exclude_if=lambda times: not times,
        description="Under load, the times of the calls or requests, thinned by rank to about 2,000 in all rounds. "
        "For generation, the times to the first token.",
    )
    uncertainty: float = Field(
        default=0,
        exclude_if=lambda width: not width,
        description="A half-width on a logarithmic scale: that of the bracket of a rate under a limit, or of times "
        "that the hypervisor distorted.",
    )
    passes: int = Field(
        default=0,
        exclude_if=lambda count: not count,
        description="For a mix, the samples are this many passes through the requests, in the order of the case's "
        "`sizes`.",
    )


class MixSpec(Record):
    """Describes timed requests that differ in size."""

    dimensions: list[str] = Field(description="The dimensions that vary.")
    sizes: list[int] = Field(description="The size of each timed request, which is the product of those dimensions.")
    total: int = Field(description="The number of requests in the data, of which the timed ones may be a sample.")
    sha256: str = Field(description="A hash of the requests.")


class ServedMix(Record):
    buckets: list[int] = Field(
        default=[], description="The sizes that it compiled for. It has none if it keeps the sizes symbolic."
    )
    is_padded: bool = Field(default=False, description="Whether requests are padded to the buckets.")
    request_ms: list[float] = Field(default=[], description="The mean time of each request.")
    first_call_extra_ms: float | None = Field(
        default=None,
        description="How much longer a worker's first call on a size takes than the later ones, on average.",
    )


class Recompile(Record):
    """Records a compile for an input set of another shape than the first."""

    input_set: int
    compile_s: float = Field(description="The time to compile the model.")
    cached: bool = Field(description="Whether the cache had the compiled model.")


class ImportedLog(Record):
    latency_key: str = Field(description="The key in the log that gave the latency.")
    blocks: list[str] = Field(description="The log's blocks of text, unchanged.")
    summary_text: str = Field(description="The summary as the log has it.")
    summary: Any = Field(default=None, description="The same summary, parsed.")


class Latency(Record):
    median: Positive
    mean: float
    std: float
    min: float
    max: float
    p90: float | None = None
    p99: float | None = None


class Ratio(Record):
    ratio: Positive = Field(description="One figure divided by another.")
    low: Positive | None = Field(description="The lower end of the 95% interval.")
    high: Positive | None = Field(description="The upper end of the 95% interval.")
    verdict: Literal["faster", "slower", "same", "unclear"] = Field(description="What the interval shows.")
    across_hosts: bool = Field(default=False, description="Whether the two ran on different machines.")
    assumed: bool = Field(
        default=False,
        description="Whether the interval rests mostly on an assumed spread, which this run could not measure.",
    )


class OperatorTime(Record):
    """Holds the time that an operator takes in one run of the model."""

    name: str
    kind: str = Field(description="The kind of operator.")
    calls: float = Field(description="How often it is called.")
    ms: float = Field(description="The time of all those calls.")


class _Served(Record):
    instances: int = Field(description="The instances that run side by side.")
    threads: int = Field(description="The threads of each instance.")
    batch_size: int = Field(description="The samples in one call.")
    samples_per_s: float = Field(description="The rate of all instances together.")
    p50_ms: float = Field(description="The median latency.")
    p99_ms: float = Field(description="The 99th percentile of the latency.")
    peak_rss_mb: float = Field(description="The sum of the instances' peak memory.")


class SetUp(_Served):
    """Holds what the search measured for one way of dividing the CPUs, with a queue that is always full."""

    on_frontier: bool = Field(
        default=False, description="Whether no other set-up has both a higher rate and a lower median latency."
    )
    predicted_per_s: float | None = Field(
        default=None, description="Under a limit, the rate that a simulation with its calls' times expects to meet it."
    )


class Throughput(_Served):
    """Holds the best set-up, as it was measured afresh. Its rate is 0 if no rate meets the limit."""

    max_latency_ms: float | None = Field(
        default=None, description="The limit on latency. If no rate meets it, the result has no `latency_ms`."
    )
    upper_per_s: float | None = Field(
        default=None, description="Under a limit, the highest rate that meets it lies between `samples_per_s` and this."
    )
    requests: int = Field(
        description="The number of requests behind the percentiles. Without a limit, those are calls."
    )
    late_requests: int = Field(default=0, description="How many of them missed the limit.")
    checked_calls: int = Field(default=0, description="How many calls had their outputs looked at.")
    set_ups: list[SetUp] = Field(default=[], description="The figures of each set-up of the search.")


class Parting(Record):
    """Says where a backend first prefers another token than the reference."""

    step: int = Field(description="The step, from 0.")
    row: int = Field(description="The row of the batch, from 0.")
    gap: float | None = Field(description="The distance between the two tokens' logits, on the reference.")
    is_tie: bool = Field(description="Whether the two tokens tie.")


class Generation(Record):
    first_token_ms: float = Field(description="The median time to the first token.")
    tokens_per_s: float = Field(description="The rate of the later tokens, in all rows of the batch.")
    token_ms: dict[str, float] = Field(description="`p10`, `p50`, `p90` and `p99` of the time of one step.")
    tokens: list[int] = Field(description="The backend's own new token ids for the first row.")
    text: str = Field(default="", description="The text of those tokens.")
    parting: Parting | None = Field(default=None, description="Where it first leaves the reference's tokens.")
    prompt_sha256: str | None = Field(
        default=None, description="A hash of the prompts. The hash of the inputs covers the reference's tokens too."
    )
    tied_steps: list[int] = Field(
        default=[], description="The steps at which rounding could swap the two likeliest tokens of some row."
    )
    first_token_vs_reference: Ratio | None = Field(
        default=None, description="Its time to the first token ÷ the first backend's."
    )
    bandwidth_share: float | None = Field(
        default=None, description="The least time in which a step's bytes can be read ÷ its median time."
    )


class Bandwidth(Record):
    """Says how fast data of one size is read again and again."""

    bytes: int = Field(description="The size of the data.")
    gb_s: Positive = Field(description="The bandwidth in GB/s.")


class Roofline(Record):
    """Holds the limits of the CPUs that ran a case."""

    threads: int = Field(description="The threads that the limits hold for.")
    gflops: Positive = Field(description="The peak rate for float32.")
    bandwidths: list[Bandwidth] = Field(
        min_length=1, description="They go by rising size, and the last is that of the memory itself."
    )
