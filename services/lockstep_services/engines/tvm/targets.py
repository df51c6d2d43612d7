"""Decides what a library is compiled for, and how it is linked."""

import functools
import os
import platform
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm.support import ndk, tar, xcode

from lockstep_common.host import cpu_features
from lockstep_services.engine_api.adapter import Job, Unavailable
from lockstep_services.engines.tvm.cpu import Cpu

Link = Callable[..., None]

# Each system has a triple, a CPU that applies unless `mcpu` names one, and Xcode's SDK.
_SYSTEMS = {
    "linux-x86_64": ("x86_64-linux-gnu", "x86-64-v3", ""),
    "linux-arm64": ("aarch64-linux-gnu", "generic", ""),
    "android-arm64": ("aarch64-linux-android", "generic", ""),
    "ios": ("arm64-apple-ios13.0", "apple-a12", "iphoneos"),
    "ios-simulator": ("arm64-apple-ios14.0-simulator", "apple-m1", "iphonesimulator"),
    "ios-simulator-x86_64": ("x86_64-apple-ios13.0-simulator", "core2", "iphonesimulator"),
    "macos": ("arm64-apple-macos11.0", "apple-m1", "macosx"),
}
_DESTINATIONS = {"iOS": "ios", "iOS Simulator": "ios-simulator", "macOS": "macos"}
_RUN_ON_HARDWARE = ("host", "linux-x86_64")
_X86_VECTORS = ("avx", "avx2", "avx512f")
# This maps Linux's name of each feature that the kernels ask about to LLVM's.
_X86_FEATURES = {
    name: name.replace("_", "") for name in (*_X86_VECTORS, "avx512bw", "avx512_vnni", "avx_vnni", "avx512_bf16")
}


@dataclass(frozen=True)
class Target:
    """Describes the system that a library is compiled and linked for."""

    name: str
    cpu: Cpu
    # This is cuda, metal, coreml or empty.
    accelerator: str
    # This is the target that TVM is given.
    tvm_target: Any
    library: str
    link: Link
    # If the library is a bundle of object files, this says why.
    unlinked_because: str = ""

    @property
    def is_experimental(self) -> bool:
        return self.name not in _RUN_ON_HARDWARE or bool(self.accelerator)


def _linker(program: str) -> Link:
    def link(library: str, objects: Sequence[str], **_: Any) -> None:
        subprocess.run([program, "-shared", "-o", library, *objects], check=True)

    return link


def _linking(name: str, triple: str, sdk: str) -> tuple[str, Link, str]:
    architecture = triple.partition("-")[0]
    if sdk and shutil.which("xcrun"):
        return "model.dylib", functools.partial(xcode.create_dylib, arch=architecture, sdk=sdk), ""
    if sdk:
        return "model.tar", tar.tar, "linking for Apple's systems needs Xcode"
    if name == "android-arm64":
        if "TVM_NDK_CC" in os.environ:
            return "model.so", ndk.create_shared, ""
        return "model.tar", tar.tar, "linking for Android needs the NDK's compiler in TVM_NDK_CC"
    linkers = ["ld"] if architecture == platform.machine() else [f"{architecture}-conda-linux-gnu-ld", f"{triple}-ld"]
    if found := next(filter(shutil.which, linkers), None):
        return "model.so", _linker(found), ""
    return "model.tar", tar.tar, f"there is no {linkers[-1]} to link with"


def _apple_system(name: str) -> str:
    """Resolves `ios` to a phone or the simulator by TVM_IOS_RPC_DESTINATION, which is written as for xcodebuild."""
    destination = os.environ.get("TVM_IOS_RPC_DESTINATION", "")
    if name != "ios" or not destination:
        return name
    fields = {key.strip(): value.strip() for key, _, value in (part.partition("=") for part in destination.split(","))}
    if fields.get("platform") not in _DESTINATIONS:
        raise Unavailable(
            f"TVM_IOS_RPC_DESTINATION must be platform=iOS,id=... or platform=iOS Simulator,id=..., not {destination!r}"
        )
    return _DESTINATIONS[fields["platform"]]


def _x86_features(target: Any) -> set[str]:
    has = tvm.target.codegen.llvm_cpu_has_features
    is_x86 = str(target.attrs.get("mtriple") or tvm.target.codegen.llvm_get_system_triple()).startswith("x86")
    return {name for name, in_llvm in _X86_FEATURES.items() if is_x86 and has(in_llvm, target)}


def _cpu(name: str, mcpu: str | None, threads: int) -> Cpu:
    codegen = tvm.target.codegen
    if name == "host" and not mcpu:
        features = cpu_features()
        settings: dict[str, Any] = {"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()}
        # A hypervisor may hide what the CPU's name promises.
        if "sse2" in features:
            settings["mattr"] = [f"-{feature}" for feature in _X86_VECTORS if feature not in features]
        target = tvm.target.Target(settings)
        # LLVM may not know the CPU, or know it by the name of an older one.
        unknown = {name for name in _X86_FEATURES if name not in _X86_VECTORS} - _x86_features(target)
        return Cpu.from_features(features - unknown, target, threads)
    triple, usual = _SYSTEMS[name][:2] if name != "host" else (codegen.llvm_get_system_triple(), "")
    if mcpu and mcpu not in codegen.llvm_get_cpu_archlist(tvm.target.Target({"kind": "llvm", "mtriple": triple})):
        raise Unavailable(f"LLVM knows no CPU {mcpu!r} for {triple}")
    is_arm = not triple.startswith("x86")
    mattr = ["+neon"] if is_arm else []
    target = tvm.target.Target({"kind": "llvm", "mtriple": triple, "mcpu": mcpu or usual, "mattr": mattr})
    vectors = set() if is_arm else _x86_features(target)
    if name == "host" and (missing := vectors - cpu_features()):
        raise Unavailable(f"mcpu={mcpu} needs {min(missing)}, which this CPU lacks")
    return Cpu.from_features(["asimd"] if is_arm else vectors, target, threads)


def target_for(job: Job) -> Target:
    name = _apple_system(job.options.get("target", "host"))
    cpu = _cpu(name, job.options.get("mcpu"), job.threads)
    accelerator = "cuda" if job.device == "cuda" else job.options.get("accelerator", "")
    target = cpu.target
    if job.device == "cuda":
        target = tvm.target.Target.from_device(tvm.cuda(0)).with_host(cpu.target)
    elif accelerator == "cuda":
        target = tvm.target.Target({"kind": "cuda", "arch": job.options.get("cuda-arch", "sm_75")}, cpu.target)
    elif accelerator == "metal":
        target = tvm.target.Target("metal", cpu.target)
    if name == "host":
        return Target(name, cpu, accelerator, target, "model.so", _linker("ld"))
    triple, _, sdk = _SYSTEMS[name]
    return Target(name, cpu, accelerator, target, *_linking(name, triple, sdk))
