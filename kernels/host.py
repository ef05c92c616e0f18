"""The cores and memory that this process may use, container limits included."""

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

HUGE_PAGE = 2 << 20
_MAP_NORESERVE = 0x4000


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in the unified tree and in the controller's own."""
    mount = root / "sys/fs/cgroup"
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (mount / controllers / part for part in (own, *own.parents))


def free_memory(root: Path = Path("/")) -> int:
    free = psutil.virtual_memory().available
    for group in _cgroups("memory", root):
        for limit, usage, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            # A limit of "max" is a ValueError, and no limit.
            with suppress(OSError, ValueError):
                room = int((group / limit).read_text()) - int((group / usage).read_text())
                words = (group / "memory.stat").read_text().split()
                stat = dict(zip(words[::2], words[1::2], strict=True))
                files = sum(
                    int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive")
                )
                free = min(free, room + files)
    return max(free, 0)


def cores(root: Path = Path("/")) -> int:
    """Physical cores: a second thread on a core adds nothing to a matmul."""
    allowed = os.sched_getaffinity(0)
    count = len(allowed)
    with suppress(OSError):
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        count = len({(root / siblings.format(cpu)).read_text() for cpu in allowed})
    for group in _cgroups("cpu", root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                if quota > 0:
                    count = min(count, math.ceil(quota / period))
    return count


def pages(size: int) -> NDArray[np.uint8]:
    """Zeros on huge pages, which take no memory until they are touched."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=flags)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    skip = -whole.ctypes.data % HUGE_PAGE
    return whole[skip : skip + size]


def clear(part: NDArray[np.uint8]) -> None:
    """Zeroes some of what `pages` gave. Whole huge pages go back to the system."""
    address = part.ctypes.data
    begin = min(-address % HUGE_PAGE, len(part))
    end = begin + (len(part) - begin) // HUGE_PAGE * HUGE_PAGE
    part[:begin] = part[end:] = 0
    if end > begin:
        whole: Any = part.base
        whole.base.obj.madvise(mmap.MADV_DONTNEED, address + begin - whole.ctypes.data, end - begin)
