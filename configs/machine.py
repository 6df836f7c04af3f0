"""What this machine, or its container, allows a process."""

import resource
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def free_ram() -> int:
    """What this process may still allocate, inside its container's limit. File cache counts as free."""
    free = psutil.virtual_memory().available
    for folder, limit_file, used_key in (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")):
        limit = CGROUP / folder / limit_file
        if limit.is_file() and (text := limit.read_text().strip()).isdigit():
            stat = limit.with_name("memory.stat")
            used = dict(map(str.split, stat.read_text().splitlines())) if stat.is_file() else {}
            free = min(free, int(text) - int(used.get(used_key, 0)))
    return free


def cores_within_quota(cores: int) -> int:
    """Threads beyond the container's quota get the whole process throttled."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in files).split())
            if quota > 0:
                return min(cores, max(1, quota // period))
    return cores


def raise_open_file_limit() -> None:
    """Each connection is a file, and 1,024 is a common limit."""
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
