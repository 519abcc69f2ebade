"""Tells lccl when a callback is added to one of torch's futures, and when one is waited for.

A callback may issue collectives. So that their order depends on no race, it takes its place in
the group's order when it is added: see Place in internal/queue. torch's future class is
final, and shows nothing of that, so its Python methods are wrapped. They do what they did before.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from collections.abc import Callable

    from lccl import _C
else:
    from lccl._shim import load

    _C = load()

_Future: Any = torch._C.Future
_then, _add_done_callback, _wait = _Future.then, _Future.add_done_callback, _Future.wait
_get_future, _collect_all = dist.Work.get_future, torch._C._collect_all


class _Chain:
    """What an operation's future shares with all that `then` derives from it.

    Their callbacks run in the order added, as they would if the operation were done already.
    Left to itself, torch would run those of a derived future before the rest of its parent's.
    """

    def __init__(self, source: _C.Source, *, own_thread: bool = False) -> None:
        self.source = source
        self._own_thread = own_thread
        self._waiting: deque[tuple[Any, Any]] = deque()  # Each future, and a callback's trigger.
        self._lock = threading.RLock()  # A signal's handler may add a callback too.
        self._running = False

    def trigger_after(self, future: Any, trigger: Any) -> None:
        """Complete `trigger` when `future` is done, and the triggers before it are."""
        if future.done():
            trigger.set_result(None)
        else:
            self._waiting.append((future, trigger))
            _add_done_callback(future, self._start)

    def _start(self, _: object) -> None:
        with self._lock:
            if self._running:
                return
            self._running = True
        if self._own_thread:
            threading.Thread(target=self._run, daemon=True).start()
        else:
            self._run()

    def _run(self) -> None:
        while (trigger := self._next()) is not None:
            trigger.set_result(None)

    def _next(self) -> Any:
        with self._lock:
            self._running = bool(self._waiting) and self._waiting[0][0].done()
            return self._waiting.popleft()[1] if self._running else None


# The chain of each future, and of each work that has been asked for one.
_chains: weakref.WeakKeyDictionary[Any, _Chain] = weakref.WeakKeyDictionary()
_UNKNOWN = _C.Source([])


@functools.cache
def install() -> None:
    """Wrap torch's methods, once."""
    for owner, name, wrapper in (
        (_Future, "then", functools.partialmethod(_add, _then)),
        (_Future, "add_done_callback", functools.partialmethod(_add, _add_done_callback)),
        (_Future, "wait", _wait_in_lccl),
        (dist.Work, "get_future", _future_of_work),
        (torch._C, "_collect_all", _future_of_all),
    ):
        setattr(owner, name, wrapper)


def _add(future: Any, add: Callable[[Any, object], Any], callback: Callable[[Any], object]) -> Any:
    chain = _chains.get(future)
    if chain is not None and chain.source.ordered:
        place, trigger = _C.Place(chain.source), _Future([])
        derived = add(trigger, lambda _: place.run(callback, future))
        chain.trigger_after(future, trigger)
    else:
        derived = add(future, lambda done: _C.Place(_UNKNOWN).run(callback, done))
    if chain is not None and derived is not None:
        _chains[derived] = chain
    return derived


def _wait_in_lccl(future: Any) -> Any:
    if not future.done() and (chain := _chains.get(future)) is not None:
        chain.source.wait()
    return _wait(future)


def _future_of_work(work: dist.Work) -> Any:
    future = _get_future(work)
    # Each call gives a new Python object for the same future.
    _chains[future] = _chains.setdefault(work, _Chain(_C.Source(work)))
    return future


def _future_of_all(futures: list[Any]) -> Any:
    combined = _collect_all(futures)
    chains = [_chains.get(future) for future in futures]
    source = _C.Source([_UNKNOWN if chain is None else chain.source for chain in chains])
    # It completes inside another chain's run. A callback that waited there for a collective
    # would hold up the rest of that chain, which may come before it in the group's order.
    _chains[combined] = _Chain(source, own_thread=True)
    return combined
