"""How much memory this process can still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which version 2 leaves unnamed: the file of the limit, and the key of what is held.
_NAMES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def free_bytes() -> int:
    """What the machine has available, or what a container's or a job's limit leaves."""
    return min([int(psutil.virtual_memory().available), *_left_by_cgroups()])


def _left_by_cgroups() -> Iterator[int]:
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controller, own = line.split(":", 2)
        for group in [Path(own), *Path(own).parents] if controller in _NAMES else []:
            folder, (limit, held) = (
                CGROUPS / controller / group.relative_to("/"),
                _NAMES[controller],
            )
            with suppress(OSError, ValueError, KeyError):  # it is not visible, or has no limit
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit).read_text()) - int(usage[held])
