"""Leaving a group: by destroying it, by exiting, and as a worker whose function returns."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from ranks import (
    TRANSPORTS,
    assert_usable,
    blaming,
    eventually,
    interrupted,
    on_ranks,
    run_ranks,
    takes,
)

LARGE = 1 << 18


@on_ranks(2, over=TRANSPORTS[:2])
def test_destroy_finishes_what_was_issued(job):
    total, again = torch.full((LARGE,), job.rank + 1.0), torch.full((4,), job.rank + 10.0)
    message = torch.full((LARGE,), 7.0 if job.rank == 0 else 0.0)
    if job.rank == 1:
        job.expect("destroying")
        time.sleep(1)
    dist.all_reduce(total, async_op=True).get_future().then(lambda _: dist.all_reduce(again))
    if job.rank == 0:
        dist.isend(message, 1)
        dist.irecv(torch.ones(1), 1, tag=9)
        job.announce("destroying")
    else:
        dist.recv(message, 0)
    dist.destroy_process_group()
    assert [t.unique().tolist() for t in (total, again, message)] == [[3.0], [21.0], [7.0]]


def test_destroy_says_whom_it_waits_for_and_ctrl_c_ends_it(capfd):
    def body(job):
        subgroup = dist.new_group()
        if job.rank == 0:
            dist.barrier(async_op=True)
            dist.barrier(subgroup, async_op=True)
            threading.Timer(4, os.kill, [os.getpid(), signal.SIGINT]).start()
            with takes(at_least=3.5), pytest.raises(KeyboardInterrupt):
                dist.destroy_process_group()
            assert not dist.is_initialized()

    run_ranks(body)
    said = capfd.readouterr().err
    assert "cannot leave yet: barrier is waiting for rank 1" in said
    assert said.count("it was dropped") == 2


def fail_unseen(job, group=None):
    work = dist.all_reduce(torch.ones(4 + job.rank), group=group, async_op=True)
    eventually(work.is_completed)
    return work


@pytest.mark.parametrize("future", [False, True])
@on_ranks(2)
def test_destroy_raises_a_failure_that_nobody_saw(job, future):
    first, second = dist.new_group(), dist.new_group()
    for group in (first, second):
        work = fail_unseen(job, group)
        if future:
            work.get_future()
    with pytest.raises(dist.DistBackendError, match=r"mismatch.*nothing had waited"):
        dist.destroy_process_group(first)
    assert first not in dist.distributed_c10d._world.pg_map
    assert_usable()
    with pytest.raises(dist.DistBackendError, match="mismatch"):
        dist.destroy_process_group()
    assert not dist.is_initialized()
    job.init(store="again")
    assert_usable()


def through_ddp(job):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    return dist.barrier if job.rank else lambda: model(torch.ones(2)).sum().backward()


@pytest.mark.parametrize(
    "way",
    [
        lambda job: fail_unseen(job).wait,
        lambda job: fail_unseen(job).get_future().wait,
        lambda job: dist.all_reduce(torch.ones(4 + job.rank), async_op=True).get_future().wait,
        lambda job: fail_unseen(job) and dist.barrier,
        through_ddp,
    ],
)
@on_ranks(2)
def test_destroy_does_not_raise_a_failure_again(job, way):
    learn = way(job)
    with pytest.raises(RuntimeError, match="mismatch"):
        learn()
    dist.destroy_process_group()


@on_ranks(2)
def test_a_slow_new_group_does_not_hide_a_failure_of_the_default_one(job):
    fail_unseen(job)
    time.sleep(0.3 * job.rank)
    assert_usable(dist.new_group())
    with pytest.raises(dist.DistBackendError, match=r"mismatch.*nothing had waited"):
        dist.destroy_process_group()


def test_an_exit_prints_what_failed_and_what_is_dropped(capfd):
    def body(job):
        fail_unseen(job, dist.new_group())
        if job.rank == 0:
            sys.kept = dist.all_reduce(torch.ones(1), async_op=True)
        else:
            time.sleep(600)

    run_ranks(body, exits=True, lost=[1])
    said = capfd.readouterr().err
    assert "all_reduce #1: mismatch" in said
    assert "all_reduce #1: closed: it was dropped, as the process is exiting" in said


@pytest.mark.parametrize("threaded", [False, True])
@on_ranks(3, over=TRANSPORTS[:2], init=False)
def test_a_worker_whose_function_returns_has_left_in_good_order(job, threaded):
    def give():
        job.init()
        if threaded:
            threading.Timer(0.3, dist.send, [torch.full((4,), 7.0), 1]).start()
        else:
            dist.send(torch.full((4,), 7.0), 1)

    if job.rank == 0:
        worker = multiprocessing.get_context("fork").Process(target=give)
        worker.start()
        worker.join()
        job.post("returned", worker.exitcode)
        return
    job.init()
    assert job.read("returned") == 0
    message = torch.zeros(4)
    if job.rank == 1:
        dist.recv(message, 0)
        dist.send(message, 2)
    else:
        dist.recv(message, 1)
    assert message.tolist() == [7.0] * 4
    with blaming(0) as raised:
        dist.barrier()
    assert "died" not in str(raised.value)


@on_ranks(2, over=TRANSPORTS[:2])
def test_a_messages_timeout_runs_while_someone_waits(job):
    group = dist.new_group()
    assert_usable(group)
    if job.rank == 0:
        job.expect("late")
        dist.send(torch.full((1,), 7.0), 1, group)
        job.expect("done")
        return
    group.set_timeout(timedelta(seconds=1))
    message = torch.zeros(1)
    standing = dist.irecv(message, 0, group)
    never = dist.irecv(torch.zeros(1), 0, group, tag=1).get_future().then(lambda done: done.wait())
    time.sleep(1.5)
    assert not standing.is_completed()
    job.announce("late")
    eventually(standing.is_completed)
    assert message.item() == 7
    interrupted(never.wait)
    with takes(), pytest.raises(RuntimeError, match=r"timed out.*rank 0"):
        never.wait()
    job.announce("done")
