"""A rank that is started again: by torchrun, or through torch's reconfigure API."""

import subprocess
import sys
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

import lccl
from ranks import (
    PATIENCE,
    TRANSPORTS,
    Job,
    assert_usable,
    backend_of,
    blaming,
    eventually,
    interrupted,
    on_ranks,
    takes,
)

needs_reconfigure = pytest.mark.skipif(
    not hasattr(dist, "_reconfigure"), reason="not in this torch"
)
needs_abort_hooks = pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "register_abort_hook"), reason="not in this torch"
)

DIES_ONCE = """
import os, signal, torch, torch.distributed as dist

dist.init_process_group("lccl")
group = dist.new_group()
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
for step in range(10):
    if (attempt, step, dist.get_rank()) == (0, 5, 0):
        os.kill(os.getpid(), signal.SIGKILL)
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total, group=group)
os.write(1, f"attempt {attempt} sums to {total}\\n".encode())
"""


def test_torchrun_restarts_a_job_whose_rank_was_killed(tmp_path):
    (tmp_path / "job.py").write_text(DIES_ONCE)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1", "job.py"]
    shown = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=5 * PATIENCE)
    assert shown.splitlines() == ["attempt 1 sums to 3"] * 2


def handles_of(job, processes):
    """Exchange handles out of band."""
    if not (job.folder / f"handle-{job.rank}.event").exists():
        job.post(f"handle-{job.rank}", dist._get_reconfigure_handle())
    return [job.read(f"handle-{process}") for process in processes]


@needs_reconfigure
@on_ranks(4, over=TRANSPORTS, init=False, lost=[1])
def test_a_restarted_rank_joins_again(job):
    failures = []
    if job.rank != 3:
        Job(job.rank, 3, job.folder).init(enable_reconfigure=True)
        dist.group.WORLD.register_abort_hook(7, lambda: failures.append(job.rank))
        dist._reconfigure(1, handles_of(job, [0, 1, 2])).wait()
        assert_usable()
    job.kill(1)
    if job.rank == 3:  # The new process of rank 1.
        Job(1, 3, job.folder).init(enable_reconfigure=True)
    else:
        with blaming(1):
            dist.barrier()
        dist._reconfigure(2, handles_of(job, [2, 0])).wait()
        assert (dist.get_rank(), dist.get_world_size()) == (1 - job.rank // 2, 2)
        assert lccl.original_ranks() == [2, 0]
        assert_usable()

    dist._reconfigure(3, set(handles_of(job, [0, 2, 3]))).get_future().wait()
    assert (dist.get_rank(), dist.get_world_size()) == ([0, 3, 2].index(job.rank), 3)
    assert backend_of().get_error() == ErrorType.SUCCESS
    assert_usable()
    assert failures == ([] if job.rank == 3 else [job.rank])


@needs_reconfigure
@on_ranks(2, init=False)
def test_a_reconfigure_that_fails_can_be_tried_again(job):
    Job(0, 1, job.folder).init(store=job.tcp_store(), enable_reconfigure=True)
    assert dist._supports_reconfigure()
    dist.group.WORLD.set_timeout(timedelta(seconds=55))
    handles = handles_of(job, [0, 1])
    if job.rank == 0:
        with takes(at_least=0.2), blaming(1, dist.DistStoreError):
            dist._reconfigure(1, handles, timeout=timedelta(seconds=0.3))
        interrupted(lambda: dist._reconfigure(2, handles))
    with pytest.raises(dist.DistBackendError, match="until reconfigure"):
        dist.barrier()
    job.meet("failed")
    dist._reconfigure(3, handles, timeout=timedelta(seconds=44)).wait()
    assert backend_of().options._timeout == timedelta(seconds=55)

    for words, uuid, given in [
        ("already used", 3, handles),
        ("own handle", 4, [handles[1 - job.rank]]),
        ("own handle", 4, []),
        ("twice", 4, handles * 2),
        ("not a handle", 4, [*handles, "gloo:0:1:0:"]),
        ("not a handle", 4, [*handles, handles[0] + "0"]),
        ("not a handle", 4, [*handles, handles[0].replace(":1:0", ":1:-")]),
        ("not a handle", 4, [*handles, "x" + "é" * 100]),
    ]:
        with pytest.raises(ValueError, match=words):
            dist._reconfigure(uuid, given)
    with pytest.raises(ValueError, match="positive"):
        dist._reconfigure(4, handles, timeout=timedelta(0))
    assert_usable()
    lccl.shrink()
    assert_usable()
    assert not dist._supports_reconfigure()


@needs_reconfigure
@on_ranks(2, exits=True)
def test_reconfigure_ends_the_old_work_of_a_plain_group(job):
    dist.group.WORLD.register_abort_hook(1, lambda: None)  # Still there at exit.
    receiving = dist.irecv(torch.ones(1), 1 - job.rank)
    dist._reconfigure(1, handles_of(job, [1, 0])).wait()
    with pytest.raises(dist.DistBackendError):
        receiving.wait()
    assert dist.get_rank() == 1 - job.rank
    assert_usable()


@needs_abort_hooks
@pytest.mark.parametrize("ending", ["death", "timeout", "abort", "destroy"])
@on_ranks(3, lost=[2])
def test_abort_hooks_run_once_before_a_failure_is_reported(job, ending):
    group, calls = dist.group.WORLD, []

    def look():
        calls.append(backend_of().get_error())

    assert getattr(group, "supports_abort_hooks", True)  # torch 2.14 has hooks, but not this.
    group.register_abort_hook(1, lambda: 1 / 0)
    group.register_abort_hook(2, look)
    group.register_abort_hook(3, lambda: calls.append("unregistered"))
    group.unregister_abort_hook(3)
    job.meet("ready")
    if ending == "destroy":
        dist.destroy_process_group()
        assert calls == []
        return
    if ending == "death":
        job.kill(2)
    elif job.rank == 2:
        return
    elif ending == "timeout":
        group.set_timeout(timedelta(seconds=0.3))
    elif job.rank == 0:
        threading.Timer(0.1, group.abort).start()
    expected = {"death": ErrorType.REMOTE_ERROR, "timeout": ErrorType.TIMEOUT}
    for _ in range(2):
        with takes(), pytest.raises(dist.DistBackendError):
            dist.barrier(async_op=True).wait()
        if ending == "abort":
            eventually(lambda: calls)  # They may be running on the thread that aborted.
        assert calls == [expected.get(ending, ErrorType.COMM_ERROR)]
