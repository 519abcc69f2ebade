"""A torch Store in Redis, and the rendezvous behind init_method="redis://...".

Importing this module loads the shim, and so starts Go's runtime.
"""

import os
from datetime import timedelta
from typing import TYPE_CHECKING
from urllib.parse import unquote

from torch._C._distributed_c10d import PrefixStore, Store

if TYPE_CHECKING:
    from lccl import _C
else:
    from lccl._shim import load

    _C = load()

_DEFAULT_TIMEOUT = timedelta(minutes=5)  # As for torch's own stores.
_FOREVER = timedelta(days=36500)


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
        super().__init__(url.encode(errors="surrogateescape"), timeout)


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
    # torch's own keys (its barrier's counter, Gloo's addresses) are the same in every job.
    job = _C.meet(store, rank, world_size, timeout or _FOREVER)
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
