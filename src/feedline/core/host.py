"""What this process has to work with: its memory, its cores, and its place among the ranks."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from feedline.core.deferred import Deferred, has_torch, torch

# By cgroup version: the folder, the limit, the usage, and the line that counts droppable file pages.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")
_second_split = Deferred("feedline.integrations._second_split")


def _in_process_group() -> bool:
    return has_torch() and torch.distributed.is_available() and torch.distributed.is_initialized()


def joined_ranks() -> tuple[int, int]:
    """The rank and the world size, if torch.distributed is initialised. Else those of a lone process."""
    return (torch.distributed.get_rank(), torch.distributed.get_world_size()) if _in_process_group() else (0, 1)


def rank_and_world_size() -> tuple[int, int]:
    """As `joined_ranks`, but until then what the launcher says."""
    if _in_process_group():
        return joined_ranks()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


def refuse_second_split(what: str) -> None:
    """Raise if accelerate is about to divide data that `what` has divided among the ranks already."""
    if "accelerate" in sys.modules and rank_and_world_size()[1] > 1:
        _second_split.refuse(what)


def cores_here() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_ranks() -> int:
    """How many ranks share this host. Where no launcher says, as many as it could hold."""
    for name in _LOCAL_RANKS:
        if os.environ.get(name, "").isdigit():
            return max(int(os.environ[name]), 1)
    return max(min(rank_and_world_size()[1], os.cpu_count() or 1), 1)


def _cgroup_room(membership: Path, mount: Path) -> Iterator[int]:
    """The room under each memory limit above this process."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in _CGROUPS:
            continue
        top, limit, usage, droppable = _CGROUPS[controllers]
        # In a container the group may be named by a path that only the host has. Its limit is then at the top.
        for level in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            folder = mount / top / level
            try:
                statistics = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(statistics.get(droppable, 0))
                yield int((folder / limit).read_text()) - used
            except (OSError, ValueError):  # No such group here, or a limit of "max".
                continue


def available_memory(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int:
    """The bytes that this rank can still use, under the host's, the container's and its own limits."""
    room = min([psutil.virtual_memory().available, *_cgroup_room(membership, mount)]) // local_ranks()
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        address_space = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space != psutil.RLIM_INFINITY:
            room = min(room, address_space - process.memory_info().vms)
    return max(int(room), 0)
