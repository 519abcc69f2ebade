"""Makes lccl's backends: for torch's own groups, and for programs that put a group together."""

from __future__ import annotations

import os
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed import distributed_c10d as c10d

from lccl._groups import any_backend_in, as_lccl

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch._C._distributed_c10d import _DistributedBackendOptions

    from lccl._C import Backend

# While lccl.shrink has torch build a group, its backend is here under the group's name.
already_made: dict[str, Backend] = {}


class _AnyLccl(type):
    """Makes every lccl backend an instance. Their real class is in the shim, which loads late."""

    def __instancecheck__(cls, instance: object) -> bool:
        return instance is not None and as_lccl(instance) is instance


class ProcessGroupLCCL(metaclass=_AnyLccl):
    """A backend that is made directly, as with `torch.distributed.ProcessGroupGloo`.

    It needs no `init_process_group`. Call its methods, such as `allreduce([tensor]).wait()`, or
    register it in a `ProcessGroup`. End it with `shutdown()` or `abort()`.
    """

    def __new__(
        cls,
        store: Store,
        rank: int,
        size: int,
        timeout: timedelta = dist.default_pg_timeout,
        *,
        name: str = "direct",
    ) -> Any:
        """Return once all ranks have come to `store`. Errors and traces call the group `name`."""
        refuse_subclass(cls)
        return create(store, rank, size, timeout, name)


def refuse_subclass(cls: type) -> None:
    """Raise if `cls` derives from a class whose constructor returns one of the shim's objects."""
    if not cls.__module__.startswith("lccl."):
        raise TypeError(
            f"lccl: {cls.__name__} cannot derive from lccl's {cls.__mro__[-2].__name__}, "
            "as its own methods would be lost: wrap the backend instead"
        )


def described_by(group: _DistributedBackendOptions) -> dict[str, Any]:
    """Turn what torch gives a plug-in into the arguments of `create`."""
    return {
        "store": group.store,
        "rank": group.group_rank,
        "size": group.group_size,
        "timeout": group.timeout,
        "name": group.group_id,
        "ranks": group.global_ranks_in_group,
        "later": getattr(group, "enable_reconfigure", False),
    }


def create(
    store: Store,
    rank: int,
    size: int,
    timeout: timedelta,
    name: str,
    ranks: Sequence[int] = (),
    *,
    later: bool = False,
    for_gloo: bool = False,
    nccl: dict[str, str] | None = None,
) -> Backend:
    """Join a group. `ranks` are its members in the default group, if it is a subgroup of that.

    With `later`, they meet only when they reconfigure. `for_gloo` says that Gloo was asked for.
    `nccl` has fields of NCCL's configuration.
    """
    if not isinstance(store, Store) or not isinstance(timeout, timedelta):
        raise TypeError(
            "lccl: a group needs a Store and a timedelta, "
            f"not {type(store).__name__} and {type(timeout).__name__}"
        )
    if TYPE_CHECKING:
        from lccl import _C
    else:
        from lccl._shim import load

        _C = load()  # noqa: N806

    from lccl import _backend_type, _exit, _futures, _views

    _futures.install()
    _views.install()
    _exit.install()
    _backend_type.enforce()
    _skip_torch_flight_recorder()
    if name in already_made:
        return already_made[name]

    world = any_backend_in(dist.group.WORLD) if ranks and dist.group.WORLD else None
    if world is not None:
        # Errors and traces keep to the ranks that the job started with, through any shrink.
        originals = world._global_ranks()
        ranks = [originals[member] for member in ranks]
    others = list(filter(None, map(any_backend_in, list(c10d._world.pg_map)))) if ranks else []
    waiting = _watch_for_gloo(store, rank, list(ranks or range(size))) if for_gloo else None
    backend = _C.create_backend(
        store, rank, size, timeout, name, list(ranks), world, others, later, waiting, nccl or {}
    )
    if for_gloo:
        backend._stand_in_for_gloo()
    return backend


def _watch_for_gloo(store: Store, rank: int, members: list[int]) -> Callable[[], None]:
    """Return a function that raises if a peer has made a real Gloo group, and so will never come.

    Such a peer leaves its address under "0/RANK". To spare the store in a large job, each rank
    looks for one peer a second, starting with the next.
    """
    peer, due = rank, time.monotonic() + 1

    def look() -> None:
        nonlocal peer, due
        if time.monotonic() < due:
            return
        peer, due = (peer + 1) % len(members), time.monotonic() + 1
        if peer != rank and store.check([f"0/{peer}"]):
            raise dist.DistBackendError(
                f"lccl: rank {members[peer]} is waiting in Gloo, but on rank {members[rank]} lccl "
                "takes Gloo's place. Install lccl and set LCCL_REPLACE_GLOO for all ranks, or none."
            )

    return look


def _skip_torch_flight_recorder() -> None:
    """Keep torch's recorder off lccl's groups, unless the user has asked for it.

    It takes a traceback at every operation, and so slows a small all_reduce by half or more.
    """
    skipped: set[str] = getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", set())
    if os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE"):
        skipped.discard("lccl")
    else:
        skipped.add("lccl")
