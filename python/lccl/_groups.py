"""Finds the lccl backend inside one of torch's process groups."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

if TYPE_CHECKING:
    from lccl._C import Backend

_CPU = torch.device("cpu")


def backend_in(group: dist.ProcessGroup, device: torch.device = _CPU) -> Backend | None:
    """Return the group's backend for that kind of device, if that is lccl."""
    kind = torch.device(device.type)
    if kind not in group._device_types:
        return None
    return as_lccl(group._get_backend(kind))


def served_device(group: dist.ProcessGroup) -> torch.device:
    """Return a kind of device for which the group has lccl. The CPU comes first, and by default."""
    return next((kind for kind in (_CPU, *group._device_types) if backend_in(group, kind)), _CPU)


def any_backend_in(group: dist.ProcessGroup) -> Backend | None:
    """Return the group's lccl backend, whichever kind of device it serves, if it has one."""
    return backend_in(group, served_device(group))


def as_lccl(backend: object) -> Backend | None:
    """Return the lccl backend that this is or wraps, if any."""
    backend = getattr(backend, "wrapped_pg", backend)  # From TORCH_DISTRIBUTED_DEBUG=DETAIL.
    # Not isinstance, which would load the shim into a job that has no use for it.
    return cast("Backend", backend) if type(backend).__module__ == "lccl._C" else None


def resolve(group: object, device: torch.device = _CPU) -> tuple[dist.ProcessGroup, Backend]:
    """Return the group that a caller means, and its backend, or raise an error that says why."""
    if group is None:
        group = c10d._get_default_group()
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("lccl: this rank is not a member of the group")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"lccl: expected a ProcessGroup, not {type(group).__name__}")
    if group not in c10d._world.pg_map:
        raise ValueError("lccl: the group has been destroyed or shrunk, or torch does not know it")
    backend = backend_in(group, device)
    if backend is None:
        name = dist.get_backend(group)
        raise ValueError(f"lccl: the group's backend is {name}, not lccl, on {device.type}")
    return group, backend
