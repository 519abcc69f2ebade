"""Operations and groups on stand-in CUDA tensors, with the checks that a real GPU gets too."""

import functools
import os

import pytest
import torch
import torch.distributed as dist

import device_checks
import lccl
from cuda_stand_in import BOTH, on_gpus
from device_checks import assert_sums, backend_on
from failure_checks import failure_before_reading
from lccl import _pg_options, _register
from ranks import assert_usable, on_ranks


@on_gpus(3, connect=False)
def test_conformance(job):
    job.init(BOTH)
    assert backend_on(job.device) == "unconnected"
    for check in device_checks.CONFORMANCE:
        check(job.device)


@on_gpus(4, connect=False)
def test_a_bound_device_connects_at_once_and_splits(job):
    job.init(BOTH, device_id=job.device)
    assert backend_on(job.device) == "lccl"
    for check in device_checks.GROUPS:
        check(job.device)


@on_gpus(shared=True, backend="auto")
def test_ranks_that_share_a_gpu_get_our_engine(job):
    assert backend_on(job.device) == "lccl"
    device_checks.check_what_nccl_lacks(job.device)


@on_gpus(connect=False)
def test_a_batch_can_be_the_first_operation(job):
    job.init("cpu:gloo,cuda:lccl")
    device_checks.check_messages(job.device)


@on_gpus()
def test_one_group_serves_two_devices(job):
    other = torch.device("cuda", job.device.index - 1)
    tensor = torch.ones(3, device=other)
    dist.all_reduce(tensor, async_op=True).wait()
    assert tensor.tolist() == [2] * 3
    assert torch.cuda.current_device() == job.device.index
    dist.all_reduce(job.full(1), async_op=True).wait()
    assert job.controls.stand_in_side_streams() == 2


@on_gpus(3, connect=False, lost=[1])
def test_survivors_go_on_with_their_gpus(job):
    job.connect(device_id=job.device)
    job.kill(1)
    assert lccl.shrink().bound_device_id == job.device
    assert_sums(job.device, range(2))


@on_gpus()
def test_bad_calls_leave_the_group_usable(job):
    mine, far = job.full(1), torch.ones(5, device=torch.device("cuda", 3))
    for call, error, words in [
        (lambda: dist.all_gather([mine, torch.ones(5)], mine), ValueError, "one device"),
        (lambda: dist.all_gather([mine, far], mine), ValueError, "one device"),
        (lambda: dist.all_reduce(mine.expand(2, 5)), ValueError, "overlap"),
        (lambda: dist.broadcast(mine, 2, async_op=True), ValueError, "2"),
        (lambda: dist.recv(mine), NotImplementedError, "source"),
    ]:
        with pytest.raises(error, match=f"lccl.*{words}"):
            call()
    assert_sums(job.device, range(2))


@on_gpus()
def test_a_list_is_flattened_in_memory_of_torchs_allocator(job):
    outputs, source = [job.full(0), job.full(0)], job.full(job.rank + 1)
    before = job.controls.sim_calls(b"cuMemAllocAsync"), job.controls.stand_in_allocations()
    dist.all_gather(outputs, source)
    assert [output.tolist() for output in outputs] == [[1] * 5, [2] * 5]
    after = job.controls.sim_calls(b"cuMemAllocAsync"), job.controls.stand_in_allocations()
    assert after == before


@on_gpus(connect=False, backend="nvshmem")
def test_a_new_group_reads_the_choice_of_backend_anew(job):
    job.init(BOTH)
    os.environ["LCCL_CUDA_BACKEND"] = "lccl"
    group = dist.new_group()
    assert_sums(job.device, range(2), group)
    assert backend_on(job.device, group) == "lccl"


@on_gpus(connect=False)
def test_options_for_nccl_are_never_ignored(job):
    job.connect(device_id=job.device)
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    assert_sums(job.device, range(2), dist.new_group(pg_options=options))
    options.config.max_ctas = 4
    for make in (dist.new_group, functools.partial(dist.split_group, split_ranks=[[0, 1]])):
        with pytest.raises(NotImplementedError, match=r"options for NCCL \(max_ctas\)"):
            dist.all_reduce(job.full(1), group=make(pg_options=options))
    assert_sums(job.device, range(2))


def test_an_option_that_lccl_lacks_is_refused():
    class Options:
        backend, config, encryption_psk = "nccl", None, None

    options = Options()
    options.encryption_psk = "a secret"
    with pytest.raises(NotImplementedError, match="sets encryption_psk, which"):
        _pg_options.nccl_config(options)


@on_gpus()
def test_the_ranks_must_agree_on_determinism(job):
    use_determinism = torch._C._set_deterministic_algorithms  # The public one imports the compiler.
    use_determinism(True)
    assert_sums(job.device, range(2))
    use_determinism(job.rank == 0)
    dist.all_reduce(job.full(1).long())  # Sums of integers always repeat.
    assert "mismatch" in failure_before_reading(job.full(1))


@on_gpus()
def test_a_block_that_an_exception_leaves_open_is_reported(job):
    dist.group.WORLD._start_coalescing(job.device)
    with pytest.raises(dist.DistBackendError, match="block that has not ended"):
        dist.send(job.full(1), 1 - job.rank)
    device_checks.check_messages(job.device)


def exchange(job):
    got, peer = torch.zeros(3), 1 - job.rank
    batch = [dist.P2POp(dist.isend, torch.ones(3), peer), dist.P2POp(dist.irecv, got, peer)]
    works = dist.batch_isend_irecv(batch)
    for work in works:
        work.wait()
    assert got.tolist() == [1] * 3
    return works


@on_gpus()
def test_a_batch_on_the_cpu_beside_cuda(job):
    exchange(job)


@on_ranks(init=False)
def test_listing_cuda_changes_nothing_for_the_cpu(job):
    job.init(BOTH)
    assert_usable()
    device_checks.check_the_cpu_is_served_too(torch.device("cpu"))
    assert len(exchange(job)) == 2
    dist.destroy_process_group()
    assert not torch.cuda.is_initialized()


@pytest.mark.parametrize(
    ("built_for", "has_driver", "visible", "devices"),
    [
        ("13.0", True, None, ["cpu", "cuda"]),
        ("13.0", True, "1", ["cpu", "cuda"]),
        ("13.0", True, "", ["cpu"]),
        ("13.0", False, None, ["cpu"]),
        (None, True, None, ["cpu"]),
    ],
)
def test_cuda_is_listed_only_where_it_can_work(
    monkeypatch, tmp_path, built_for, has_driver, visible, devices
):
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(_register, "_DRIVER_FILES", [tmp_path if has_driver else tmp_path / "no"])
    monkeypatch.setattr(os, "environ", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert _register._devices() == devices
