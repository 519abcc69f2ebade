"""One rank of hosts.py. Rank 0 prints each row's seconds, as a line of JSON.

The default group is Gloo's, whose barrier leaves the cores to those who are still at work.
"""

import functools
import json
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # Before there is a group, which it would keep alive.
from torch import nn

import lccl

MIB = 1 << 20
FLOAT32_SIZE = 4
WIDTH, LAYERS, BATCH = 1024, 12, 8
CONNECTIONS = 8
TURN_SECONDS = 1.0
FEWEST_CALLS = 3


@dataclass
class Contender:
    """One way to run a row. Only `call` is timed."""

    call: Callable[[], object]
    reset: Callable[[], object] = lambda: None
    is_right: Callable[[], bool] = lambda: True


def sums(group: Any, size: int, pieces: int = 1, *, int8: bool = False) -> Contender:
    """Return `pieces` all-reduces at once, of `size` bytes in all."""
    ranks = dist.get_world_size()
    seeded = torch.Generator().manual_seed(0)
    pattern = torch.randint(-1000, 1000, (size // FLOAT32_SIZE,), generator=seeded).float()
    mine, total = pattern * (dist.get_rank() + 1), pattern * (ranks * (ranks + 1) // 2)
    tensor = torch.empty_like(mine)
    tolerance = total.abs().max().item() / 100 if int8 else 0
    reduce = functools.partial(lccl.all_reduce, group=group, compress="int8" if int8 else None)

    def call() -> None:
        for work in [reduce(piece, async_op=pieces > 1) for piece in tensor.chunk(pieces)]:
            if work is not None:
                work.wait()

    return Contender(
        call, lambda: tensor.copy_(mine), lambda: torch.allclose(tensor, total, 0, tolerance)
    )


def training(group: Any) -> Contender:
    """Return a step of DDP on a batch so small that the gradients' way takes most of the time."""
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(LAYERS))
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*layers), process_group=group, gradient_as_bucket_view=True
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    rows = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank()))

    def step() -> None:
        optimizer.zero_grad(set_to_none=False)
        model(rows).square().mean().backward()
        optimizer.step()

    def ranks_agree() -> bool:
        checksum = sum(weight.double().sum().item() for weight in model.parameters())
        return highest(checksum) == -highest(-checksum)

    return Contender(step, is_right=ranks_agree)


class Ring:
    """Plain TCP connections from each host's first rank to the next host's."""

    def __init__(self) -> None:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        ranks_per_host = int(os.environ["LOCAL_WORLD_SIZE"])
        self._hosts = ranks // ranks_per_host
        count = CONNECTIONS if rank % ranks_per_host == 0 else 0
        addresses: list[Any] = [None] * ranks
        with socket.create_server((os.environ["HOST_ADDRESS"], 0)) as listener:
            dist.all_gather_object(addresses, listener.getsockname())
            following = addresses[(rank + ranks_per_host) % ranks]
            self._outgoing = [socket.create_connection(following) for _ in range(count)]
            self._incoming = [listener.accept()[0] for _ in range(count)]
        for connection in self._outgoing:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._threads = ThreadPoolExecutor(2 * CONNECTIONS)

    def moving(self, size: int) -> Contender:
        """Return the least that a host must send for an all-reduce of `size` bytes, all at once."""
        share = 2 * size * (self._hosts - 1) // self._hosts // CONNECTIONS
        data = os.urandom(share)
        buffers = [bytearray(share) for _ in self._incoming]

        def receive(connection: socket.socket, buffer: bytearray) -> None:
            if connection.recv_into(buffer, share, socket.MSG_WAITALL) != share:
                raise ConnectionError("the previous host has left")

        def call() -> None:
            receipts = self._threads.map(receive, self._incoming, buffers)
            sends = self._threads.map(lambda connection: connection.sendall(data), self._outgoing)
            list(zip(sends, receipts, strict=True))

        return Contender(call)


def highest(number: float) -> float:
    """Return the highest of the ranks' numbers."""
    tensor = torch.tensor(number, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def take_turn(name: str, contender: Contender, calls: int) -> float:
    """Return the slowest rank's mean. An untimed call first lines up the ranks, and warms TCP."""
    dist.barrier()
    seconds = []
    for _ in range(1 + calls):
        contender.reset()
        start = time.perf_counter()
        contender.call()
        seconds.append(time.perf_counter() - start)
    slowest = highest(statistics.fmean(seconds[1:]))
    if not contender.is_right():
        sys.exit(f"{name} gave rank {dist.get_rank()} a wrong result")
    return slowest


def race(contenders: dict[str, Contender], rounds: int) -> dict[str, float]:
    """Return the median of each contender's turns."""
    calls = {
        name: max(FEWEST_CALLS, int(TURN_SECONDS / take_turn(name, contender, FEWEST_CALLS)))
        for name, contender in contenders.items()
    }
    turns = [
        {name: take_turn(name, contender, calls[name]) for name, contender in contenders.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(turn[name] for turn in turns) for name in contenders}


def contenders_in(row: str, ours: Any, ring: Ring) -> dict[str, Contender]:
    """Return lccl, Gloo and the sockets, ready for one of hosts.py's rows."""
    if row == "ddp":
        size = LAYERS * (WIDTH + 1) * WIDTH * FLOAT32_SIZE
        pair = training(ours), training(None)
    else:
        size, pieces = {"small": (MIB // 4, 1), "burst": (16 * MIB, 16)}.get(row, (25 * MIB, 1))
        pair = sums(ours, size, pieces, int8=row == "int8"), sums(None, size, pieces)
    return {"lccl": pair[0], "Gloo": pair[1], "sockets": ring.moving(size)}


def main() -> None:
    """Run as: hosts_rank.py ROUNDS ROW..."""
    rounds, *rows = sys.argv[1:]
    dist.init_process_group("gloo")
    ours, ring = dist.new_group(backend="lccl"), Ring()
    for row in rows:
        seconds = race(contenders_in(row, ours, ring), int(rounds))
        if dist.get_rank() == 0:
            print(json.dumps(seconds), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
