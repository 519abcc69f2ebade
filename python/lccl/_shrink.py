"""Puts the group that the survivors of a failure agree on in the place of torch's old one."""

from __future__ import annotations

import operator
import re
from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch._C._distributed_c10d import DebugLevel, Store, get_debug_level, set_debug_level
from torch.distributed import distributed_c10d as c10d

from lccl._backend import already_made
from lccl._groups import as_lccl, resolve, served_device

if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch._C._distributed_c10d import Backend as TorchBackend

    from lccl._C import Backend


def shrink(
    group: dist.ProcessGroup | None = None,
    *,
    exclude: Iterable[int] = (),
    timeout: timedelta | None = None,
) -> dist.ProcessGroup:
    """Replace `group` with a group of its ranks that are left, in their old order, and return it.

    Every survivor calls this. It needs no store. Ranks that are proved to have died or left are
    not waited for, nor are the global ranks in `exclude`. Any other has `timeout` to call, by
    default the group's, and is then left out. Those that came must outnumber those, or equal them
    and have the lowest rank. The new group has the old one's timeout, and the old one is destroyed.

    If `group` is the default group, so is the result: the global ranks are numbered afresh, and
    every other group is destroyed. `original_ranks` tells who is left.

    A second backend of the group, as in "cpu:lccl,cuda:nccl", is aborted and made anew.
    """
    group, old = _resolve_on_any_device(group)
    config = dist.get_backend_config(group)
    if "mpi" in c10d.BackendConfig(config).get_device_backend_map().values():
        raise NotImplementedError(f"lccl: cannot shrink {config}: MPI's world cannot be made anew")
    if timeout is None:
        timeout = old.options._timeout
    elif not isinstance(timeout, timedelta):
        raise TypeError(f"lccl: the timeout must be a timedelta, not {type(timeout).__name__}")
    elif timeout <= timedelta(0):
        raise ValueError(f"lccl: the timeout must be positive, not {timeout}")
    members = [dist.get_global_rank(group, rank) for rank in range(old.size())]
    excluded = _group_ranks(exclude, members, members[old.rank()])

    is_default = group is dist.group.WORLD
    retired = list(c10d._world.pg_map) if is_default else [group]
    backends = [backend for each in retired for backend in _backends_of(each)]
    for backend in backends:  # A survivor may be waiting there, for one that is now here.
        if (ours := as_lccl(backend)) is None:
            backend.abort()
        elif ours is not old:
            ours._abort_because("the default group is being shrunk")
    name = _next_name(group.group_name)
    new, store = old._survivors(name, excluded, timeout)

    # Below, only a second backend talks to other ranks. Without one, no death can leave the
    # survivors in different states.
    global_rank_of = dict(zip(old._global_ranks(), members, strict=True))
    ranks = [] if is_default else [global_rank_of[rank] for rank in new._global_ranks()]
    backend_name = dist.get_backend(group)
    dist.destroy_process_group(group)
    for ours in filter(None, map(as_lccl, backends)):
        ours.shutdown()  # The wrapper of older releases of torch does not pass it on.
    return _install(new, store, name, ranks, backend_name, like=group)


def original_ranks(group: dist.ProcessGroup | None = None) -> list[int]:
    """Return the global rank that each member of `group` had in `init_process_group`."""
    return _resolve_on_any_device(group)[1]._global_ranks()


def _resolve_on_any_device(group: dist.ProcessGroup | None) -> tuple[dist.ProcessGroup, Backend]:
    known = dist.group.WORLD if group is None else group
    if isinstance(known, dist.ProcessGroup):
        return resolve(group, served_device(known))
    return resolve(group)


def _backends_of(group: dist.ProcessGroup) -> set[TorchBackend]:
    return {group._get_backend(device) for device in group._device_types}


def _group_ranks(exclude: Iterable[int], members: list[int], own: int) -> list[int]:
    excluded = {operator.index(rank) for rank in exclude}
    if strangers := excluded.difference(members):
        raise ValueError(f"lccl: cannot exclude rank {min(strangers)}, which is not in the group")
    if own in excluded:
        raise ValueError(f"lccl: rank {own} is excluded, so it must not call shrink")
    return [index for index, rank in enumerate(members) if rank in excluded]


def _next_name(name: str) -> c10d.GroupName:
    """Name a group's successor. Stale device meshes, which hold names, must not find it."""
    earlier = re.fullmatch(r"(.*)/shrunk(\d+)", name)
    base, count = earlier.groups() if earlier else (name, 0)
    return c10d.GroupName(f"{base}/shrunk{int(count) + 1}")


def _install(
    backend: Backend,
    store: Store,
    name: c10d.GroupName,
    ranks: list[int],
    backend_name: str,
    like: dist.ProcessGroup,
) -> dist.ProcessGroup:
    """Have torch build and register a group around `backend`. No `ranks` means the default."""
    level = get_debug_level()
    if level == DebugLevel.DETAIL:  # Its wrapper would connect a Gloo group.
        set_debug_level(DebugLevel.INFO)
    # With a bound device, NCCL would split the default group, which needs the ranks that are gone.
    world = dist.group.WORLD
    bound = world.bound_device_id if world else None
    already_made[name] = backend
    try:
        if world:
            world.bound_device_id = None
        group, _ = c10d._new_process_group_helper(
            backend.size(),
            backend.rank(),
            ranks,
            backend_name,
            store,
            name,
            timeout=backend.options._timeout,
            group_desc=like.group_desc,
        )
    finally:
        del already_made[name]
        set_debug_level(level)
        if world:
            world.bound_device_id = bound
    assert isinstance(group, dist.ProcessGroup)
    group.bound_device_id = like.bound_device_id  # Given any sooner, it would connect the GPUs.
    members = ranks or range(backend.size())
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(members)}
    if not ranks:
        c10d._update_default_pg(group)
        c10d._world.group_count = 1  # As after init_process_group.
    return group
