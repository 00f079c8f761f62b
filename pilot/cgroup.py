"""What the kernel says of this process's memory: the limit, and how often it has killed to keep to it."""

import os
import re
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # the other version of cgroups, or a level that is not shown to us
        return ""


def _levels() -> list[Path]:
    """Our memory cgroup and those above it, in either version."""
    levels = []
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own = Path(path.lstrip("/"))
            levels += [_ROOT / controllers / level for level in (own, *own.parents)]
    return levels


def memory_limit() -> int:
    """In bytes: the tightest cgroup's, or the node's whole memory."""
    texts = (_read(level / name).strip() for level in _levels() for name in ("memory.max", "memory.limit_in_bytes"))
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, filter(str.isdigit, texts))])


def oom_kills() -> int:
    """How many processes of the nearest cgroup that counts them, else of the node, were killed for lack of memory."""
    paths = [level / name for level in _levels() for name in ("memory.events", "memory.oom_control")]
    counts = (re.search(r"^oom_kill (\d+)", _read(path), re.MULTILINE) for path in [*paths, Path("/proc/vmstat")])
    return next((int(count[1]) for count in counts if count), 0)
