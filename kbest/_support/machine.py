"""The memory and the CPUs available to this process, within its container or batch job.

Existing libraries read only the root cgroup, where a Slurm job has no limit.
"""

import functools
import math
import os
import sys
from collections.abc import Iterator
lazy import resource

PROCESS_CGROUP_FILE = "/proc/self/cgroup"
CGROUP_ROOT = "/sys/fs/cgroup"

# For cgroup v2 and v1: the limit's file, and the fields of memory.stat that the kernel cannot reclaim without swap.
_MEMORY_FIELDS = {"memory.max": ("anon", "shmem"), "memory.limit_in_bytes": ("total_rss", "total_shmem")}


def get_available_memory() -> float:
    """Return the bytes left by the machine, the cgroups and the address-space limit. Only Linux is queried."""
    if sys.platform != "linux":
        return 2.0**46
    available = [(_read_integer("/proc/meminfo", "MemAvailable:") or 2.0**36) * 1024]
    for directory in _iter_cgroup_directories("memory"):
        for limit_file, fields in _MEMORY_FIELDS.items():
            if limit := _read_integer(f"{directory}/{limit_file}"):
                available.append(limit - sum(_read_integer(f"{directory}/memory.stat", field) for field in fields))
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        available.append(limit - _read_integer("/proc/self/status", "VmSize:") * 1024)
    return max(min(available), 0)


def count_available_cpus() -> int:
    return min([os.process_cpu_count() or 1, *_read_cpu_quotas()])


@functools.cache
def _read_cpu_quotas() -> list[int]:
    quotas = []
    for directory in _iter_cgroup_directories("cpu"):
        fields = _read_text(f"{directory}/cpu.max").split() or [
            field for name in ("quota", "period") for field in _read_text(f"{directory}/cpu.cfs_{name}_us").split()
        ]
        if len(fields) == 2 and fields[0].isdigit():  # "max" and "-1" mean no quota
            quotas.append(math.ceil(int(fields[0]) / int(fields[1])))
    return quotas


def _iter_cgroup_directories(controller: str) -> Iterator[str]:
    """Yield the directories of this process's cgroup and of its ancestors, in cgroup v1 or v2."""
    for line in filter(None, _read_text(PROCESS_CGROUP_FILE).split("\n")):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            components = [component for component in path.split("/") if component]
            for depth in range(len(components) + 1):
                yield os.path.join(CGROUP_ROOT, controller if controllers else "", *components[:depth])


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _read_integer(path: str, key: str | None = None) -> int:
    """Return the integer that follows `key` in a file, or that starts the file. Return 0 if there is none."""
    fields = _read_text(path).split()
    try:
        return int(fields[fields.index(key) + 1 if key else 0])
    except IndexError, ValueError:
        return 0
