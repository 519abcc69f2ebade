"""A torch Store in Redis, and the rendezvous behind init_method="redis://...".

Importing this module loads the shim, and so starts Go's runtime.
"""

import os
import secrets
import time
from datetime import timedelta
from typing import TYPE_CHECKING
from urllib.parse import unquote

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

if TYPE_CHECKING:
    from lccl import _C
else:
    from lccl._shim import load

    _C = load()

_DEFAULT_TIMEOUT = timedelta(minutes=5)  # As for torch's own stores.
_POLL_SECONDS = 0.02
_LAST_LOOK = timedelta(milliseconds=1)
_KEYS = "rendezvous.v1"


class RedisStore(_C.Store):
    """A torch.distributed.Store kept in Redis.

    `url` is redis://[user:password@]host:port/db, or rediss://... for TLS. The password may come
    from LCCL_REDIS_PASSWORD instead. `timeout` limits each call; zero means no limit. Stores with
    one URL see the same keys, whichever job wrote them: add ?namespace=NAME for keys of your own.
    Keys last until they are deleted, unless the URL has ?expire=DURATION. They cannot be counted
    or listed, and there are no queues.
    """

    def __init__(self, url: str, timeout: timedelta = _DEFAULT_TIMEOUT) -> None:
        # The shim's own complaint about a type would quote the URL, password and all.
        if not isinstance(url, str) or not isinstance(timeout, timedelta):
            raise TypeError("lccl: RedisStore takes a str and a timedelta")
        if not url.strip().lower().startswith(("redis://", "rediss://")):
            raise ValueError("lccl: a RedisStore's URL starts with redis:// or rediss://")
        super().__init__(_encode(url), timeout, False)


def _encode(url: str) -> bytes:
    return url.encode(errors="surrogateescape")


def meet(url: str, timeout: timedelta | None) -> tuple[Store, int, int]:
    """Return a store that no other job has written to, this rank, and the number of ranks."""
    address, _, query = url.partition("?")
    # torch has added its own parameters, so white space that ended the URL is now inside it.
    address = address.strip()
    parameters = [parameter.strip() for parameter in query.split("&") if parameter.strip()]
    rank = _take_number(parameters, "rank", "RANK")
    world_size = _take_number(parameters, "world_size", "WORLD_SIZE")
    if not 0 <= rank < world_size:
        raise ValueError(f"lccl: there is no rank {rank} in a world of {world_size}")
    if parameters:
        address += "?" + "&".join(parameters)

    timeout = _DEFAULT_TIMEOUT if timeout is None else timeout
    store = RedisStore(address, timeout)
    lobby = PrefixStore(_KEYS, _C.Store(_encode(address), timeout, True))
    job = _admit_ranks(lobby, world_size, timeout) if rank == 0 else _ask_to_join(lobby, rank)
    return PrefixStore(job, store), rank, world_size


def _take_number(parameters: list[str], name: str, variable: str) -> int:
    """Remove `name` from a query. Its default is the environment's `variable`."""
    text = os.environ.get(variable)
    for parameter in list(parameters):
        key, _, value = parameter.partition("=")
        if key == name:
            parameters.remove(parameter)
            text = unquote(value)
    if text is None:
        raise ValueError(f"lccl: a Redis rendezvous needs {name}: pass it, or set {variable}")
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"lccl: {name} is not a whole number") from None


# torch's own keys (its barrier's counter, Gloo's addresses) are the same in every job, so each job
# gets a random prefix. Rank 0 cannot tell a dead rank's ticket from a live one's, and answers every
# ticket that it sees. A rank reads only the answer to its own, which no earlier job can have left.
# Jobs that start at the same moment have a lobby each: lccl's core tells them apart.


def _admit_ranks(lobby: Store, world_size: int, timeout: timedelta) -> str:
    job = secrets.token_hex(16)
    limit = timeout.total_seconds()
    start = time.monotonic()
    answered: set[bytes] = set()
    absent = list(range(1, world_size))
    while absent := [rank for rank in absent if not lobby.check([f"{job}/joined/{rank}"])]:
        if limit and time.monotonic() - start > limit:
            # The last look is a wait, because the core's error says how ranks can miss each other.
            try:
                lobby.wait([f"{job}/joined/{rank}" for rank in absent], _LAST_LOOK)
            except dist.DistStoreError as error:
                names = ", ".join(f"rank {rank}" for rank in absent)
                raise dist.DistStoreError(
                    f"lccl: {names} did not come to Redis within {limit:g} s: {error}"
                ) from None
        for rank in absent:
            key = f"ticket/{rank}"
            if lobby.check([key]) and (ticket := lobby.get(key)) not in answered:
                lobby.set(f"answer/{ticket.hex()}", job)
                answered.add(ticket)
        time.sleep(_POLL_SECONDS)
    lobby.set(f"{job}/complete", "")
    return job


def _ask_to_join(lobby: Store, rank: int) -> str:
    ticket = secrets.token_hex(16)
    lobby.set(f"ticket/{rank}", ticket)
    try:
        job = lobby.get(f"answer/{ticket.encode().hex()}").decode()
    except dist.DistStoreError as error:
        raise dist.DistStoreError(f"lccl: no answer from rank 0 through Redis: {error}") from None
    lobby.set(f"{job}/joined/{rank}", "")
    # Or this rank's ticket for its next rendezvous could be answered by this one.
    try:
        lobby.wait([f"{job}/complete"])
    except dist.DistStoreError as error:
        raise dist.DistStoreError(
            f"lccl: not every rank came to Redis, and rank 0 says which: {error}"
        ) from None
    return job
