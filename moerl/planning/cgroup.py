"""The memory limit that a container or a Slurm job puts on this process. The kernel kills a job that passes it."""

import math
from pathlib import Path

_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}
"""By controller, which is blank in version 2: the hierarchy's folder, and the limit's file."""


def memory_limit(root: Path = Path("/")) -> float:
    """In bytes: the least limit of this process's control group and those above it."""
    limits = [math.inf]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for hierarchy, name in (_FILES[own] for own in controllers.split(",") if own in _FILES):
            # A container may see only its own group, at the top of the hierarchy.
            group = Path(path.lstrip("/"))
            files = (root / "sys/fs/cgroup" / hierarchy / own / name for own in (group, *group.parents))
            texts = (file.read_text().strip() for file in files if file.is_file())
            limits += [int(text) for text in texts if text != "max"]
    return min(limits)
