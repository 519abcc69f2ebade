"""One rank of a suite of `make test-gpu`. It needs no pytest.

Usage: gpu_rank.py SUITE cuda|cpu STORE_URL RANK SIZE
"""

import faulthandler
import signal
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

import device_checks
import lccl
import training_checks
import window_checks


def can_add_to_signals(device):
    """GPUs that only PCIe joins cannot. Trying ends the group, so this uses one of its own."""
    device_checks.assert_sums(device, range(dist.get_world_size()))  # NVSHMEM's world comes first.
    group, refused = dist.new_group(), torch.zeros(1)
    try:
        with lccl.Window.register(torch.zeros(1, device=device), group=group) as window:
            window.signal(0)
    except RuntimeError as error:
        print("adding to a signal:", error)
        refused.fill_(2 if isinstance(error, NotImplementedError) else 1)
    dist.all_reduce(refused, dist.ReduceOp.MAX)
    dist.destroy_process_group(group)
    assert refused != 1, "it failed, and not because some rank refused it"
    return not refused


def check_windows(device):
    window_checks.check_windows(device, adds=can_add_to_signals(device))


SUITES = {
    "conformance": device_checks.CONFORMANCE,
    "groups": device_checks.GROUPS,
    "ddp": training_checks.DDP,
    "fsdp2": training_checks.FSDP2,
    "windows": [check_windows],
}


def main(suite, kind, url, rank, size):
    faulthandler.register(signal.SIGTERM, chain=True)  # Shows where a rank hangs.
    rank, size, device = int(rank), int(size), torch.device("cpu", 0)
    if kind == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    # The other suites connect at their first operation.
    bound = device if suite in ("groups", "fsdp2") else None
    dist.init_process_group("lccl", url, timedelta(minutes=2), size, rank, device_id=bound)
    for check in SUITES[suite]:
        check(device)
        dist.barrier()
        if rank == 0:
            print("ok", check.__name__, flush=True)
    print(f"rank {rank} was served by {device_checks.backend_on(device)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
