"""Says what a compiled library needs of the CPU that runs it."""

import json
import platform
from typing import Any

from lockstep_common.host import cpu_features, instruction_sets
from lockstep_services.engine_api import Job, Unsupported

# These are Linux's names of the features that LLVM may use in numerical code.
_X86 = (
    "ssse3", "sse4_1", "sse4_2", "avx", "avx2", "fma", "f16c", "bmi2", "avx_vnni", "avx512f", "avx512bw", "avx512cd",
    "avx512dq", "avx512vl", "avx512vbmi", "avx512_vbmi2", "avx512_vnni", "avx512_bf16", "avx512_fp16",
)  # fmt: skip


def needs_of(target: Any, *, is_for_host: bool) -> dict[str, Any]:
    """Returns the architecture and the features of an LLVM target, as an export records them."""
    from tvm.target import codegen

    machine = platform.machine() if is_for_host else str(target.attrs["mtriple"]).partition("-")[0]
    if machine != "x86_64":
        return {"architecture": machine, "features": instruction_sets() if is_for_host else []}
    in_llvm = {name: name.replace("4_", "4.").replace("_", "") for name in _X86}
    features = [name for name in _X86 if codegen.llvm_cpu_has_features(in_llvm[name], target)]
    # A hypervisor may hide a feature that the CPU's name promises, and the library has run without it.
    return {"architecture": machine, "features": [x for x in features if x in cpu_features() or not is_for_host]}


def recorded_needs(job: Job) -> dict[str, Any]:
    """Returns what the export that is the job's model needs. A bare library does not say."""
    return dict(json.loads(job.settings.get("export", "{}")).get("cpu", {}))


def check_needs(job: Job) -> None:
    if missing := [name for name in recorded_needs(job).get("features", ()) if name not in cpu_features()]:
        raise Unsupported(f"the export needs a CPU with {', '.join(missing)}")
