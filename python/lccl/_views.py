"""Refuses a lazily negated or conjugated view as the output of one of lccl's operations.

torch's dispatcher hands a backend a resolved copy of such a view. That is right for an input, but
a result would be written to the copy, and lost. The backend cannot tell, so this looks first.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist

from lccl._groups import backend_in

_KEYS = ("Negative", "Conjugate")
# Each writes to its first argument. Lists of lists reach the shim unresolved, which refuses them.
_OPERATIONS = (
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_into_tensor_coalesced_",
    "allreduce_",
    "allreduce_coalesced_",
    "alltoall_",
    "alltoall_base_",
    "broadcast_",
    "gather_into_tensor_",
    "recv_",
    "recv_any_source_",
    "reduce_",
    "reduce_scatter_",
    "reduce_scatter_tensor_coalesced_",
    "scatter_",
)


@functools.cache
def install() -> torch.library.Library:
    """Register the checks, once. They last as long as the result, which the cache keeps."""
    library = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
    for name in _OPERATIONS:
        if hasattr(torch.ops.c10d, name):
            for key in _KEYS:
                resolve = torch.library.get_kernel(f"c10d::{name}", key)
                check = functools.partial(_check, name, resolve)
                library.impl(name, check, key, with_keyset=True)  # type: ignore[no-untyped-call]
    return library


def _check(name: str, resolve: Any, keys: object, *arguments: Any, **options: Any) -> Any:
    outputs = arguments[0] if isinstance(arguments[0], list) else [arguments[0]]
    lazy = [output for output in outputs if output.is_neg() or output.is_conj()]
    at = next(i for i, given in enumerate(arguments) if isinstance(given, torch.ScriptObject))
    group = dist.ProcessGroup.unbox(arguments[at])
    if lazy and backend_in(group, lazy[0].device) and _writes(name, group, arguments[at + 1 :]):
        raise ValueError(
            "lccl: an output cannot be a lazily negated or conjugated view: "
            "call resolve_neg() or resolve_conj(), and pass the result"
        )
    return resolve.call_boxed(keys, *arguments, **options)


def _writes(name: str, group: dist.ProcessGroup, rest: tuple[Any, ...]) -> bool:
    """Tell whether this rank's outputs are written, given the arguments that follow the group."""
    if name == "broadcast_":
        return bool(rest[0] != group.rank())
    if name == "reduce_":
        return bool(rest[1] == group.rank())
    return True
