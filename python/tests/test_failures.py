"""Ranks that die, stall, leave or disagree: an error, soon, that says who."""

import os
import signal
import subprocess
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType, WorkResult

from oracle import assert_same, sample
from ranks import (
    TRANSPORTS,
    Job,
    assert_usable,
    backend_of,
    blaming,
    eventually,
    fork,
    on_ranks,
    takes,
)


def signal_self_soon(number):
    threading.Timer(0.2, os.kill, [os.getpid(), number]).start()


def reduce_for_ever(job):
    while True:
        tensor = torch.ones(1 << 20)
        dist.all_reduce(tensor)
        assert (tensor == job.world).all()


@on_ranks(3, over=TRANSPORTS, lost=[0])
def test_survivors_name_a_killed_rank_and_start_again(job):
    job.meet("ready")
    if job.rank == 0:
        signal_self_soon(signal.SIGKILL)
    with takes(), blaming(0):
        reduce_for_ever(job)
    with takes(), blaming(0):
        dist.barrier()
    assert backend_of().get_error() == ErrorType.REMOTE_ERROR
    with takes():
        dist.destroy_process_group()
    Job(job.rank - 1, 2, job.folder).init(store="second")
    assert_usable()


@on_ranks(4, over=TRANSPORTS, lost=[3])
def test_a_death_reaches_ranks_that_wait_for_someone_else(job):
    receiving = dist.irecv(torch.ones(1), (job.rank + 1) % 3)
    job.kill(3)
    with takes(), blaming(3):
        receiving.wait()


@on_ranks(3, over=TRANSPORTS, lost=[2])
def test_children_do_not_hide_a_death(job):
    assert_usable()
    if job.rank == 2:
        # Each lives for as long as the job's folder does.
        wait = 'while [ -d "$0" ]; do sleep 0.1; done'
        subprocess.Popen(["sh", "-c", wait, job.folder], close_fds=False)
        if fork() == 0:
            while job.folder.exists():
                time.sleep(0.1)
            os._exit(0)
    job.kill(2)
    with takes(), blaming(2):
        dist.barrier()


@on_ranks(4, over=TRANSPORTS, lost=[0, 3])
def test_a_latecomer_hears_the_first_cause_and_not_its_echoes(job):
    job.kill(3)
    if job.rank < 2:
        with blaming(3):
            dist.barrier()
    if job.rank == 1:
        dist.destroy_process_group()
    job.kill(0)
    if job.rank == 2:
        with takes(), pytest.raises(dist.DistBackendError, match=r"peer lost: rank 3 "):
            dist.recv(torch.ones(1), 1)


@on_ranks(4, over=TRANSPORTS, lost=[3])
def test_a_death_fails_every_group_with_that_process_and_no_other(job):
    with_it, without = dist.new_group([0, 2, 3]), dist.new_group([0, 1, 2])
    job.kill(3)
    with blaming(3):
        dist.barrier()
    if job.rank != 1:
        eventually(lambda: backend_of(with_it).get_error() == ErrorType.REMOTE_ERROR)
        with blaming(3):
            dist.send(torch.ones(1), 2 - job.rank, with_it)
    assert_usable(without)
    assert_usable(dist.new_group([0, 1, 2]))


@on_ranks(3, over=TRANSPORTS, lost=[2])
def test_new_group_does_not_wait_for_a_dead_member(job):
    job.kill(2)
    with takes(), blaming(2):
        dist.new_group()


@on_ranks(2, over=["shm", "tcp"], lost=[1])
def test_a_failure_reaches_every_view_of_pending_work(job):
    if job.rank == 1:
        job.expect("started")
        os.kill(os.getpid(), signal.SIGKILL)
    plain, observed = (dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2))
    batch = dist.group.WORLD.allreduce_coalesced([torch.ones(1), torch.ones(1).int()])
    receiving = dist.irecv(torch.ones(1), 1)
    futures = [observed.get_future(), batch.get_future()]
    job.announce("started")
    for work in (plain, observed, batch, receiving):
        with takes(), blaming(1):
            work.wait()
        assert work.is_completed()
        assert not work.is_success()
        assert work.get_future_result().wait() == int(WorkResult.COMM_ERROR)
    for future in [*futures, plain.get_future()]:
        with blaming(1):
            future.wait()
    with blaming(1):
        plain.result()


@on_ranks(4, over=TRANSPORTS, lost=[3])
def test_errors_in_a_subgroup_show_the_rank_in_the_job(job):
    group = dist.new_group([2, 3])
    job.meet("ready")
    if job.rank == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    if job.rank == 2:
        with blaming(3):
            dist.barrier(group)


@pytest.mark.parametrize("limit", ["group", "set_timeout", "operation"])
@on_ranks(3)
def test_a_timeout_names_the_absent_rank(job, limit):
    second, group, options = timedelta(seconds=1), dist.group.WORLD, dist.AllreduceOptions()
    job.meet("ready")
    if limit == "group":
        second *= 2  # It limits the group's creation too.
        group = dist.new_group(timeout=second)
    elif limit == "set_timeout":
        group.set_timeout(second)
    else:
        options.timeout = second
    job.meet("set")
    if job.rank != 1:
        with takes(at_least=0.3), blaming(1):
            group.allreduce([torch.ones(1)], options).wait()
        assert backend_of(group).get_error() == ErrorType.TIMEOUT


@on_ranks(4, over=TRANSPORTS)
def test_a_timeout_says_how_far_each_absent_rank_came(job):
    dist.barrier()
    dist.broadcast(torch.ones(7), 0)
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    job.meet("ready")
    if job.rank in (0, 2):
        with takes(at_least=0.3), pytest.raises(dist.DistBackendError) as caught:
            dist.all_reduce(torch.ones(1))
        caught.match(r"all_reduce #3: timed out.* rank 1, rank 3 .*broadcast #2")


@on_ranks(2)
def test_barriers_take_a_timeout(job):
    group = dist.new_group()
    group.monitored_barrier(timedelta(seconds=30))
    job.meet("ready")
    if job.rank == 0:
        options = dist.BarrierOptions()
        options.timeout = timedelta(seconds=0.3)
        with takes(at_least=0.3), blaming(1):
            dist.group.WORLD.barrier(options).wait()
        with takes(), pytest.raises(RuntimeError, match="1 failed to pass monitoredBarrier"):
            group.monitored_barrier(options.timeout, wait_all_ranks=True)


@on_ranks(3, init=False)
def test_a_rank_that_never_joins_is_a_store_error(job):
    if job.rank != 2:
        with takes(at_least=0.5), pytest.raises(dist.DistStoreError, match=r"\brank 2\b"):
            job.init(timeout=2)


@on_ranks(3, over=TRANSPORTS, lost=[2])
def test_a_stopped_rank_is_named_at_the_timeout(job):
    dist.group.WORLD.set_timeout(timedelta(seconds=1.5))
    job.meet("ready")
    if job.rank == 2:
        signal_self_soon(signal.SIGSTOP)
    with takes(at_least=1), blaming(2):
        reduce_for_ever(job)


@on_ranks(4, over=["mixed"], init=False)
def test_ranks_that_are_paused_for_longer_than_the_heartbeat_fail_nobody(job):
    os.environ["LCCL_HEARTBEAT_TIMEOUT"] = "2"
    job.init()
    job.meet("ready")
    if job.rank == 0:
        for pid in map(job.pid_of, [1, 2, 3]):  # One on this host, and all of the other.
            os.kill(pid, signal.SIGSTOP)
            threading.Timer(3.5, os.kill, [pid, signal.SIGCONT]).start()
    for _ in range(100):
        assert_usable()


@pytest.mark.parametrize("destroy", [False, True])
@on_ranks(3, over=["shm", "mixed"], exits=True)
def test_a_rank_that_finishes_early_fails_only_those_who_need_it(job, destroy):
    tensor = sample(2000, job.rank)
    time.sleep(0.2 * job.rank)
    dist.broadcast(tensor, 0)
    assert_same(tensor, sample(2000, 0))
    if job.rank == 0:
        if destroy:
            dist.destroy_process_group()
        return
    eventually(lambda: job.is_dead(0))
    time.sleep(0.3)  # Time for a wrong verdict.
    (dist.send if job.rank == 1 else dist.recv)(tensor.fill_(job.rank), 3 - job.rank)
    assert (tensor == 1).all()
    job.announce(f"exchanged {job.rank}")
    job.expect(f"exchanged {3 - job.rank}")
    if job.rank == 1:
        with takes(), blaming(0):
            dist.recv(tensor, 0)


def broadcast_then_barrier(tensor, root):
    dist.broadcast(tensor, root)
    dist.barrier()  # A root need not hear from anyone, so it may learn only here.


DISAGREEMENTS = {
    "count": (lambda odd: dist.all_reduce(torch.ones(777 + odd)), "777", "778"),
    "tiny or huge": (
        lambda odd: dist.all_reduce(torch.ones(1 << 22 if odd else 9)),
        "4194304",
        "9",
    ),
    "empty": (lambda odd: dist.all_reduce(torch.ones(0 if odd else 555)), "555", "0"),
    "dtype": (
        lambda odd: dist.all_reduce(torch.ones(4, dtype=torch.int32 if odd else torch.float32)),
        "int32",
        "float32",
    ),
    "op": (
        lambda odd: dist.all_reduce(torch.ones(4), dist.ReduceOp.MIN if odd else dist.ReduceOp.SUM),
        "min",
        "sum",
    ),
    "operation": (
        lambda odd: dist.barrier() if odd else dist.all_reduce(torch.ones(4)),
        "barrier",
        "all_reduce",
    ),
    "dtype of one width": (
        lambda odd: broadcast_then_barrier(torch.ones(4).to([torch.bfloat16, torch.half][odd]), 0),
        "bfloat16",
        " float16",
    ),
    "root": (lambda odd: broadcast_then_barrier(torch.ones(4), 2 * odd), "root", "broadcast"),
}


@pytest.mark.parametrize("subject", DISAGREEMENTS)
@on_ranks(3, over=TRANSPORTS)
def test_every_rank_hears_both_sides_of_a_disagreement(job, subject):
    call, *sides = DISAGREEMENTS[subject]
    with takes(), blaming(2) as caught:
        call(int(job.rank == 2))
    assert all(side in str(caught.value).lower() for side in sides), caught.value


@on_ranks(3, over=TRANSPORTS)
def test_splits_that_disagree_show_both_sides(job):
    expected = [111, 111, 111] if job.rank != 2 else [112, 110, 111]
    output = torch.zeros(333)
    with takes(), pytest.raises(dist.DistBackendError, match="mismatch") as caught:
        dist.all_to_all_single(output, torch.ones(333), expected, [111] * 3)
    if job.rank == 2:
        caught.match(r"\b111\b")
        caught.match(r"\b11[02]\b")
    assert not output.any()


@pytest.mark.parametrize("room", [50, 200])
@on_ranks(2, over=["shm", "tcp"])
def test_a_receive_of_the_wrong_size_writes_nothing_beyond_it(job, room):
    if job.rank == 1:
        dist.isend(torch.ones(100), 0)
        return
    block = torch.zeros(400)
    with takes(), blaming(1):
        dist.recv(block[:room], 1)
    assert not block[room:].any()


@on_ranks(3, over=TRANSPORTS)
def test_abort_releases_waiters_on_every_rank(job):
    job.meet("ready")
    if job.rank == 0:
        threading.Timer(0.2, dist.group.WORLD.abort).start()
    with takes(), pytest.raises(dist.DistBackendError, match="abort"):
        dist.recv(torch.ones(1), (job.rank + 1) % 3)
    assert backend_of().get_error() == ErrorType.COMM_ERROR


@on_ranks(3, over=TRANSPORTS)
def test_destroy_cancels_receives_on_other_threads(job):
    job.meet("ready")
    if job.rank == 0:
        receiving = dist.irecv(torch.ones(1), 2)
        threading.Timer(0.2, dist.destroy_process_group).start()
        with takes(), pytest.raises(dist.DistBackendError):
            dist.recv(torch.ones(1))
        with takes(), pytest.raises(dist.DistBackendError):
            receiving.wait()
    elif job.rank == 1:
        with takes(), blaming(0):
            dist.recv(torch.ones(1), 0)


@on_ranks(3, over=TRANSPORTS)
def test_a_wait_that_gives_up_fails_nobody(job):
    tensor = torch.ones(1)
    if job.rank == 2:
        job.expect("gave up")
    work = dist.all_reduce(tensor, async_op=True)
    if job.rank == 0:
        with takes(at_least=0.1), pytest.raises(dist.DistError, match="not cancelled"):
            work.wait(timedelta(seconds=0.1))
        job.announce("gave up")
    work.wait()
    assert tensor.item() == 3
