"""How a failure on a GPU reaches a program that is not waiting for it, under default settings."""

import ctypes
import math
import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import failure_checks
from cuda_stand_in import on_gpus
from oracle import all_gather_single
from ranks import PATIENCE, blaming, eventually, exit_as_a_script_does


def issue_in_vain(job, **options):
    """Have rank 0 start a sum that times out, as rank 1 never does."""
    dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
    tensor = job.full(1)
    return tensor, dist.all_reduce(tensor, **options)


def rank_1_stays_away(job):
    if job.rank == 1:
        job.expect("done")
    return job.rank == 1


def read_after_the_future(job):
    return issue_in_vain(job, async_op=True)[1].get_future().wait()[0].tolist()


def read_with_the_gil_held(job):
    tensor, _ = issue_in_vain(job)
    ctypes.PyDLL(job.controls._name).stand_in_synchronize()
    return tensor.data_ptr()


def read_after_a_finalizer_has_met_the_failure(job):
    class Reader:
        def __del__(self):
            tensor.cpu()

    tensor, _ = issue_in_vain(job)
    Reader()
    return tensor.tolist()


@on_gpus(lost=[1])
def test_an_output_cannot_be_read_after_a_failure(job):
    for check in failure_checks.FAILURES:
        check(job.device)


@pytest.mark.parametrize(
    "read",
    [read_after_the_future, read_with_the_gil_held, read_after_a_finalizer_has_met_the_failure],
)
@on_gpus()
def test_the_exception_comes_before_the_output_and_once(job, read):
    if rank_1_stays_away(job):
        return
    saved = []
    with blaming(1) as raised:
        saved.append(read(job))
    assert not saved
    assert "all_reduce #2" in str(raised.value)
    time.sleep(0.2)
    job.announce("done")


@on_gpus()
def test_the_thread_that_issued_gets_the_exception(job):
    if rank_1_stays_away(job):
        return
    outcomes = []

    def train():
        try:
            outcomes.append(issue_in_vain(job)[0].tolist())
        except dist.DistBackendError as error:
            outcomes.append(error)

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert isinstance(outcomes[0], dist.DistBackendError)
    job.announce("done")


@on_gpus()
def test_the_main_thread_gets_the_exception_of_a_thread_that_has_ended(job):
    if rank_1_stays_away(job):
        return
    issued = []
    thread = threading.Thread(target=lambda: issued.extend(issue_in_vain(job)))
    with blaming(1):
        thread.start()
        thread.join()
        issued[0].tolist()
    job.announce("done")


@on_gpus()
def test_a_thread_that_gets_no_exception_reads_nans(job):
    if rank_1_stays_away(job):
        return
    dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
    strided, saved = job.full(1, (6,))[::2], []
    issued, copied = threading.Event(), threading.Event()

    def save():
        issued.wait()
        saved.extend(strided.tolist())
        copied.set()

    threading.Thread(target=save).start()
    with blaming(1):
        dist.all_reduce(strided)
        issued.set()
        strided.tolist()
    assert copied.wait(PATIENCE)
    assert [math.isnan(value) for value in saved] == [True] * 3
    job.announce("done")


@on_gpus(exits=True)
def test_a_failure_that_a_call_raises_is_not_raised_again(job):
    if rank_1_stays_away(job):
        return
    with blaming(1):
        issue_in_vain(job, async_op=True)[1].wait(timedelta(seconds=PATIENCE))
    job.full(0).tolist()
    dist.destroy_process_group()
    job.announce("done")


@on_gpus(connect=False, exits=True)
def test_a_blocking_wait_is_the_only_place_that_raises(job):
    os.environ["LCCL_BLOCKING_WAIT"] = "1"
    job.connect()
    if rank_1_stays_away(job):
        return
    _, work = issue_in_vain(job, async_op=True)
    eventually(work.is_completed, PATIENCE)
    with blaming(1):
        work.wait()
    job.announce("done")


@on_gpus(lost=[0])
def test_a_job_whose_last_collective_fails_does_not_exit_with_0(job):
    if job.rank == 0:
        issue_in_vain(job)
        exit_as_a_script_does()
    eventually(lambda: job.is_dead(0), PATIENCE)
    with open(f"/proc/{job.pid_of(0)}/stat") as stat:
        assert os.waitstatus_to_exitcode(int(stat.read().split()[-1])) == 1


@on_gpus(exits=True)
def test_an_aborted_operation_keeps_its_tensors_until_the_stream_has_passed_it(job):
    """The stand-in spoils memory that is freed, as a tensor that took its place would."""
    dist.barrier()  # Or the abort could fail the first sum, whose end lccl may not have seen.
    job.announce(f"ready {job.rank}")
    job.expect("ready 1")
    if rank_1_stays_away(job):
        return
    output, source, usual = job.full(0, (10,)), job.full(7), torch.accelerator.current_stream()
    seen = (ctypes.c_float * 5).from_address(source.data_ptr())
    usual.synchronize()
    before = job.controls.stand_in_allocations()
    with torch.Stream(job.device), job.holding():
        work = all_gather_single(output, source, async_op=True)
        dist.group.WORLD.abort()
        eventually(work.is_completed, PATIENCE)
        del work, source
        assert job.controls.stand_in_allocations() == before - 1
        usual.synchronize()
        assert list(seen) == [7] * 5
    job.announce("done")
