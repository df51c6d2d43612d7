"""Defines what a report says of a backend's speed."""

from typing import Annotated, Any, Literal

from pydantic import Field

from lockstep._schema.record import Positive, Record


class Call(Record):
    # This includes copying the inputs in and the outputs out.
    duration_ms: float
    output_rms: list[float | None]


class Round(Record):
    process: int
    calls_per_sample: int
    samples_ms: Annotated[list[Positive], Field(min_length=1)]
    # There is one for each sample, and they come from load-and-run.
    calls: list[Call] = Field(default=[], exclude_if=lambda calls: not calls)
    # Under load, these are the times of the calls or requests. For generation, they are those to the first token.
    latencies_ms: list[float] = Field(default=[], exclude_if=lambda times: not times)
    # A rate that was searched for, or a time that the hypervisor distorted, is known only to within this half-width.
    # It is on a logarithmic scale.
    uncertainty: float = Field(default=0, exclude_if=lambda width: not width)
    # For a mix, the samples are this many whole passes, each in the order of the case's requests.
    passes: int = Field(default=0, exclude_if=lambda count: not count)


class MixSpec(Record):
    """Describes timed requests that differ in size."""

    # These vary.
    dimensions: list[str]
    # There is one for each request. It is the product of the sizes that vary.
    sizes: list[int]
    # The requests are a sample if the data has more than these.
    total: int
    sha256: str


class ServedMix(Record):
    # These are the sizes that it compiled for. It has none if it keeps the sizes symbolic.
    buckets: list[int] = []
    is_padded: bool = False
    # This is the mean time of each request.
    request_ms: list[float] = []
    # On average, a worker's first call on a size takes this much longer than the later ones.
    first_call_extra_ms: float | None = None


class Recompile(Record):
    """Records a compile for an input set of another shape than the first."""

    input_set: int
    compile_s: float
    cached: bool


class ImportedLog(Record):
    latency_key: str
    blocks: list[str]
    # This is the summary as the log has it.
    summary_text: str
    summary: Any = None


class Latency(Record):
    median: Positive
    mean: float
    std: float
    min: float
    max: float
    p90: float | None = None
    p99: float | None = None


class Ratio(Record):
    ratio: Positive
    low: Positive | None
    high: Positive | None
    verdict: Literal["faster", "slower", "same", "unclear"]
    # This says whether the two ran on different machines.
    across_hosts: bool = False
    # This says whether the interval rests mostly on an assumed spread, and not on one that this run measured.
    assumed: bool = False


class OperatorTime(Record):
    """Holds the time that an operator takes in one run of the model."""

    name: str
    kind: str
    calls: float
    ms: float


class _Served(Record):
    instances: int
    # These are the threads of each instance.
    threads: int
    batch_size: int
    samples_per_s: float
    p50_ms: float
    p99_ms: float
    # This is the sum over the instances.
    peak_rss_mb: float


class SetUp(_Served):
    """Holds what the search measured for one way of dividing the CPUs, with a queue that is always full."""

    # No other set-up has both a higher rate and a lower median latency.
    on_frontier: bool = False
    # Under a limit, this is the rate that a simulation with its calls' times expects to meet it.
    predicted_per_s: float | None = None


class Throughput(_Served):
    """Holds the best set-up, as it was measured afresh. Its rate is 0 if no rate meets the limit."""

    max_latency_ms: float | None = None
    # Under a limit, the highest rate that meets it lies between samples_per_s and this.
    upper_per_s: float | None = None
    # The latencies come from this many requests, or from this many calls if there is no limit.
    requests: int
    late_requests: int = 0
    # The outputs of this many calls were looked at.
    checked_calls: int = 0
    set_ups: list[SetUp] = []


class Parting(Record):
    """Says where a backend first prefers another token than the reference."""

    # These count from 0.
    step: int
    row: int
    # This is the distance between the two tokens' logits, on the reference.
    gap: float | None
    is_tie: bool


class Generation(Record):
    first_token_ms: float
    # This counts the tokens after the first, in all rows of the batch.
    tokens_per_s: float
    # These are percentiles of the time of one step.
    token_ms: dict[str, float]
    # These are the backend's own new tokens for the first row, and their text.
    tokens: list[int]
    text: str = ""
    parting: Parting | None = None
    # This hashes the prompts. The hash of the inputs covers the reference's tokens too.
    prompt_sha256: str | None = None
    # At these steps, rounding could swap the two likeliest tokens of some row.
    tied_steps: list[int] = []
    first_token_vs_reference: Ratio | None = None
    # This is the least time in which a step's bytes can be read ÷ its median time.
    bandwidth_share: float | None = None


class Bandwidth(Record):
    """Says how fast data of one size is read again and again."""

    bytes: int
    gb_s: Positive


class Roofline(Record):
    """Holds the limits of the CPUs that ran a case."""

    threads: int
    # This is the peak for float32.
    gflops: Positive
    # These go by rising size, and the last is that of the memory itself.
    bandwidths: Annotated[list[Bandwidth], Field(min_length=1)]
