"""Writes the files that Linux shows of some machines' CPUs. The layouts are real ones, but no tree is a recording."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cpu:
    core: int
    socket: int = 0
    node: int = 0
    cache: int = 0
    capacity: int | None = None
    is_atom: bool = False


LAYOUTS = {
    # Dell's firmware numbers the CPUs of two sockets in turns.
    "alternating sockets": [Cpu(n % 32, n % 2, n % 2, n % 2) for n in range(64)],
    "consecutive sockets": [Cpu(n % 32, n % 32 // 16, n % 32 // 16, n % 32 // 16) for n in range(64)],
    # This EPYC has two memory nodes, and a last cache for every 8 cores.
    "epyc": [Cpu(n % 32, 0, n % 32 // 16, n % 32 // 8) for n in range(64)],
    # A Core i9-12900K has 8 large cores with their hyperthreads side by side, and then 8 small ones.
    "alder lake": [Cpu(n // 2) for n in range(16)] + [Cpu(n, is_atom=True) for n in range(8, 16)],
    # An RK3588 has its little cores first.
    "big.LITTLE": [Cpu(n, n // 4, capacity=414 if n < 4 else 1024) for n in range(8)],
}


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def write_layout(root, cpus):
    def listed(is_member):
        return ",".join(str(number) for number, cpu in enumerate(cpus) if is_member(cpu))

    files = {"sys/devices/system/node/online": f"0-{max(cpu.node for cpu in cpus)}"}
    if atoms := listed(lambda cpu: cpu.is_atom):
        files["sys/devices/cpu_atom/cpus"] = atoms
    for number, own in enumerate(cpus):
        folder = f"sys/devices/system/cpu/cpu{number}"
        files[f"{folder}/topology/thread_siblings_list"] = listed(lambda cpu, own=own: cpu.core == own.core)
        files[f"{folder}/topology/physical_package_id"] = own.socket
        files[f"{folder}/cache/index3/shared_cpu_list"] = listed(lambda cpu, own=own: cpu.cache == own.cache)
        files[f"sys/devices/system/node/node{own.node}/cpulist"] = listed(lambda cpu, own=own: cpu.node == own.node)
        files |= {f"{folder}/cpu_capacity": own.capacity} if own.capacity else {}
    write_files(root, files)
