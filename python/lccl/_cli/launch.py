"""Runs work in child processes, none of which outlives this one.

They are forked, so that torch is imported once. This process must therefore never start Go or CUDA.
"""

import ctypes
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TypeVar

from lccl._cli import CommandError

_T = TypeVar("_T")
_PR_SET_PDEATHSIG = 1


def run_apart(work: Callable[[], _T]) -> _T:
    """Return what `work` does. If it fails, even by crashing, raise CommandError."""
    return _run_all({"its process": work}, None)[0]


def run_ranks(
    count: int,
    work: Callable[[], _T],
    timeout: timedelta,
    settings: Mapping[str, str],
    *,
    limited: bool,
) -> list[_T]:
    """Run `work` on each rank of a new lccl job on loopback, with those environment variables.

    `timeout` is the group's. If `limited`, the whole job has twice as long.
    """
    import torch.distributed as dist
    from torch._C._distributed_c10d import FileStore

    def as_rank(rank: int) -> _T:
        loopback = {f"{library}_SOCKET_IFNAME": "lo" for library in ("LCCL", "GLOO", "NCCL")}
        os.environ.update(settings, **loopback)
        store = FileStore(f"/proc/self/fd/{store_file.fileno()}", count)
        dist.init_process_group("lccl", store=store, rank=rank, world_size=count, timeout=timeout)
        result = work()
        dist.destroy_process_group()
        return result

    limit = 2 * timeout.total_seconds() if limited else None
    try:
        # A file with no name: it opens no port, and cannot be left behind.
        with tempfile.TemporaryFile() as store_file:
            return _run_all({f"rank {n}": partial(as_rank, n) for n in range(count)}, limit)
    except FileNotFoundError as error:
        raise CommandError(f"{error.strerror}: set TMPDIR") from error


def _run_all(works: dict[str, Callable[[], _T]], limit: float | None) -> list[_T]:
    context = multiprocessing.get_context("fork")
    children: dict[Connection, BaseProcess] = {}
    try:
        for name, work in works.items():
            try:
                reader, writer = context.Pipe(duplex=False)
                child = context.Process(target=_child, name=name, args=(work, writer, os.getpid()))
                with writer:
                    child.start()
            except OSError as error:
                raise CommandError(f"cannot start {name}: {error.strerror}") from error
            children[reader] = child
        return _collect(children, limit)
    finally:
        for process in children.values():
            process.kill()
        for pipe, process in children.items():
            process.join()
            pipe.close()


def _collect(children: dict[Connection, BaseProcess], limit: float | None) -> list[_T]:
    """Return every child's result, or raise the first failure: the others are its echoes."""
    start = time.monotonic()
    results: dict[Connection, _T] = {}
    while pending := [pipe for pipe in children if pipe not in results]:
        ready = wait(pending, None if limit is None else start + limit - time.monotonic())
        if not ready:
            raise CommandError(f"{children[pending[0]].name} did not finish in {limit:g} s")
        failures = []
        for pipe in (pipe for pipe in pending if pipe in ready):
            try:
                results[pipe], failure = pipe.recv()
            except EOFError:
                raise CommandError(_obituary(children[pipe])) from None
            failures += [failure] if failure else []
        if failures:
            raise failures[0]
    return [results[pipe] for pipe in children]


def _obituary(child: BaseProcess) -> str:
    child.join()
    status = child.exitcode or 0
    if status == -signal.SIGKILL:
        return f"{child.name} was killed, as happens when memory runs out"
    if status < 0:
        return f"{child.name} died of signal {-status} ({signal.strsignal(-status)})"
    return f"{child.name} exited with status {status}"


def _child(work: Callable[[], object], pipe: Connection, parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches the parent too.
    try:
        pipe.send((work(), None))
    except BrokenPipeError as error:
        pipe.send((None, error))
    except (CommandError, RuntimeError, ValueError, OSError, MemoryError) as error:
        pipe.send((None, CommandError(str(error) or repr(error))))
    # An exit now could make a rank that is still at work fail, and hide the first cause.
    while True:
        signal.pause()
