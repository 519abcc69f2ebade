"""Measures what is not one operation's time: making a group, and a 2 GiB all_reduce's memory.

Usage: torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 build/bench/scale.py
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

MIB = 1 << 20


def slowest(value: float) -> float:
    """Return the highest of the ranks' values."""
    values = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


def milliseconds(call: Callable[[], object]) -> float:
    """Return the slowest rank's time for one call."""
    dist.barrier()
    start = time.perf_counter()
    call()
    return slowest(1e3 * (time.perf_counter() - start))


def say(text: str) -> None:
    """Print once for the job."""
    if dist.get_rank() == 0:
        print(text, flush=True)


def new_group(backend: str) -> dist.ProcessGroup:
    """Return a new group of all the ranks."""
    group = dist.new_group(backend=backend)
    assert isinstance(group, dist.ProcessGroup)
    return group


def time_new_group(backend: str) -> float:
    """Return the time of making a group and running its first all_reduce."""
    groups = []

    def make() -> None:
        groups.append(new_group(backend))
        dist.all_reduce(torch.ones(16), group=groups[0])

    took = milliseconds(make)
    dist.destroy_process_group(groups[0])
    return took


def memory_mib(field: str) -> float:
    """Return a size from the kernel's account of this process, which includes shared memory."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def time_sum(tensor: torch.Tensor, group: dist.ProcessGroup) -> float:
    """Return the time of an all_reduce, whose result is checked."""
    tensor.fill_(dist.get_rank() + 1)
    took = milliseconds(lambda: dist.all_reduce(tensor, group=group))
    size = dist.get_world_size()
    if any(bound != size * (size + 1) / 2 for bound in tensor.aminmax()):
        raise SystemExit("the sum is wrong")
    return took


def compare_new_groups() -> None:
    """Print the median time of a new group on each backend. They take turns."""
    rounds = [[time_new_group(backend) for backend in ("lccl", "gloo")] for _ in range(101)]
    ours, gloo = map(statistics.median, zip(*rounds, strict=True))
    say(f"a new group and its first all_reduce: lccl {ours:.2f} ms, Gloo {gloo:.2f} ms")


def compare_sizes() -> None:
    """Print the median times of a huge all_reduce and a large one, and the memory that they add."""
    huge, large = torch.ones(2048 * MIB // 4), torch.ones(200 * MIB // 4)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = memory_mib("VmRSS")
    group = new_group("lccl")
    rounds = [[time_sum(tensor, group) for tensor in (huge, large)] for _ in range(5)]
    added = slowest(memory_mib("VmHWM") - before)
    long, short = map(statistics.median, zip(*rounds, strict=True))
    say(f"all_reduce of 2 GiB: {long:.0f} ms, {long / short:.1f} times 200 MiB's {short:.1f} ms")
    say(f"memory added to a rank by the group and those operations: {added:.1f} MiB at the peak")


def main() -> None:
    """Run as one rank."""
    parser = argparse.ArgumentParser(description="Time a new group, and a 2 GiB all_reduce.")
    add = parser.add_argument
    add("--default", choices=["lccl", "gloo"], default="lccl", help="the default group's backend")
    add("--groups", action="store_true", help="leave out the large all_reduce")
    args = parser.parse_args()
    if os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]:
        for setting in ("GLOO_SOCKET_IFNAME", "LCCL_SOCKET_IFNAME"):
            os.environ.setdefault(setting, "lo")
    torch.set_num_threads(1)
    dist.init_process_group(args.default)
    compare_new_groups()
    if not args.groups:
        compare_sizes()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
