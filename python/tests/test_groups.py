"""Making, mixing and destroying groups."""

import gc
import importlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import lccl
from oracle import assert_same, sample, total
from ranks import (
    TRANSPORTS,
    Job,
    assert_members,
    assert_usable,
    backend_of,
    eventually,
    on_ranks,
    takes,
)

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])


@on_ranks(4)
def test_overlapping_groups(job):
    for members in [[0, 3], [1, 2, 3], [2], [0, 1, 2, 3]]:
        group = dist.new_group(members)
        if job.rank in members:
            assert_members(group, members)
            tensor = sample(3, job.rank)
            dist.broadcast(tensor, members[-1], group)
            assert_same(tensor, sample(3, members[-1]))
            assert backend_of(group).options.global_ranks_in_group == members
    pair, _ = dist.new_subgroups(2)
    assert_members(pair, [job.rank & 2, job.rank | 1])


@on_ranks(4)
def test_a_device_mesh(job):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("column", "row"))
    assert_members(mesh.get_group("row"), [job.rank & 2, job.rank | 1])
    assert_members(mesh.get_group("column"), [job.rank & 1, job.rank | 2])
    assert backend_of(mesh.get_group("row")).name() == "lccl"


@pytest.mark.parametrize("backend", ["cpu:lccl", "cpu:lccl,cuda:gloo"])
@on_ranks(2, init=False)
def test_a_backend_for_each_device(job, backend):
    job.init(backend)
    assert backend_of().name() == "lccl"
    assert_usable()
    dist.barrier()
    dist.destroy_process_group()


def assert_not_custom(group):
    """TorchRec takes a group of that name for its test double, and makes up results."""
    assert group._get_backend_name() not in ("custom", "undefined")
    assert backend_of(group).name() == "lccl"
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    model(torch.tensor([[2.0 * group.rank()]])).backward()
    assert model.module.weight.grad.item() == group.size() - 1
    assert model._get_ddp_logging_data()["backend_name"] == group._get_backend_name()


@on_ranks(2)
def test_no_group_is_named_custom_and_each_backend_keeps_its_device(job):
    """It is one test, because DDP's first use in a process takes seconds."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # Registers "fake".
    world = dist.group.WORLD
    for group in (world, dist.new_group(), world.split_group([0, 1], group_name="split")):
        assert_not_custom(group)
    assert_not_custom(lccl.shrink(dist.new_group()))
    assert_not_custom(lccl.shrink())

    for other in ("fake", "gloo", "lccl"):
        for index, config in enumerate([f"cpu:lccl,cuda:{other}", f"cuda:{other},cpu:lccl"]):
            dist.destroy_process_group()
            job.init(config, store=f"{other}{index}")
            for group in (dist.group.WORLD, dist.new_group()):
                assert group._get_backend(torch.device("cuda")).name() == other
                assert_not_custom(group)


@pytest.mark.parametrize("kind", ["NCCL", "UCC"])
@pytest.mark.parametrize("order", [1, -1], ids=["lccl first", "lccl second"])
@on_ranks(1)
def test_lccl_keeps_its_device_beside_a_backend_that_cannot_run_here(job, kind, order):
    class StandIn(dist.ProcessGroupGloo):
        def name(self):
            return kind.lower()

    types, store = dist.ProcessGroup.BackendType, dist.HashStore()
    parts = [
        ("cpu", types.CUSTOM, backend_of()),
        ("cuda", getattr(types, kind), StandIn(store, 0, 1)),
    ]
    group = dist.ProcessGroup(store, 0, 1)
    group._set_default_backend(getattr(types, kind))
    for device, backend_type, backend in parts[::order]:
        group._register_backend(torch.device(device), backend_type, backend)
    assert group._get_backend_name() == kind.lower()
    for device, _, backend in parts:
        assert group._get_backend(torch.device(device)) is backend


@on_ranks(2)
def test_torchs_monitored_barrier_takes_lccl_from_2_14(job):
    if TORCH >= (2, 14):
        dist.monitored_barrier()
    else:
        with pytest.raises(ValueError, match="only implemented for GLOO"):
            dist.monitored_barrier()
    dist.group.WORLD.monitored_barrier(timedelta(seconds=30))
    assert_usable()


@pytest.mark.parametrize("backends", [("lccl", "gloo"), ("gloo", "lccl")], ids="-".join)
@on_ranks(2, init=False)
def test_beside_gloo(job, backends):
    job.init(backends[0])
    groups = [dist.group.WORLD, dist.new_group(backend=backends[1])]
    assert tuple(backend_of(group).name() for group in groups) == backends
    tensors = [sample(9, job.rank), sample(9, job.rank)]
    order = [job.rank, 1 - job.rank]
    for work in [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]:
        work.wait()
    assert_same(tensors, [total(9, 2)] * 2)


@on_ranks(2)
def test_a_thread_for_each_group(job):
    def work_on(index, group):
        for step in range(100):
            tensor = sample(step * 50, job.rank, index)
            dist.all_reduce(tensor, group=group)
            assert_same(tensor, total(step * 50, 2, index))

    groups = [dist.new_group() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work_on, range(3), groups))


class PythonStore(dist.Store):
    """A store written in Python, which lccl can call only by taking the GIL."""

    def __init__(self):
        super().__init__()
        self.inner = dist.HashStore()
        self.inner.set_timeout(timedelta(seconds=20))

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def add(self, key, delta):
        return self.inner.add(key, delta)

    def check(self, keys):
        return self.inner.check(keys)


class FourCallStore(dist.Store):
    """A store that has only set, get, add and wait, and gives up as torch's EtcdStore does."""

    def __init__(self):
        super().__init__()
        self.inner = PythonStore().inner

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def add(self, key, delta):
        return self.inner.add(key, delta)

    def wait(self, keys, override_timeout=None):
        try:
            self.inner.wait(keys, override_timeout or self.inner.timeout)
        except dist.DistStoreError:
            raise LookupError("the keys did not come") from None


def sum_among_threads(store, stagger=0):
    from lccl._shim import load

    def rank_main(rank):
        time.sleep(rank * stagger)
        backend = load().create_backend(store, rank, 3, timedelta(seconds=30), "threads", [])
        tensor = sample(5, rank)
        backend.allreduce([tensor]).wait()
        return tensor

    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(rank_main, range(3))), [total(5, 3)] * 3)


@pytest.mark.parametrize("make_store", [dist.HashStore, PythonStore, FourCallStore])
@on_ranks(1, init=False)
def test_ranks_that_are_threads(job, make_store):
    store = make_store()
    sum_among_threads(store)
    sum_among_threads(store)  # Among the keys that the first has left.
    with pytest.raises(dist.DistStoreError, match="rank 1 did not come"):
        dist.init_process_group(
            "lccl", store=store, rank=0, world_size=2, timeout=timedelta(seconds=0.3)
        )


def uses_store(job, store, members):
    """Make and check an lccl group, and return whether its members met in the default store."""
    dist.barrier()
    before = store.num_keys()
    dist.barrier()
    group = dist.new_group(members, backend="lccl")
    if job.rank in members:
        assert_members(group, members)
    dist.barrier()
    # A meeting takes three keys for each rank. One that waits for long notes that it has
    # come, and where it is waiting.
    return store.num_keys() > before + len(members) + 1


@on_ranks(3, over=TRANSPORTS, init=False)
def test_new_group_needs_no_store(job):
    job.init(store=(store := job.tcp_store()))
    for members in [[0, 2], [0, 1, 2], [0, 2]]:
        assert not uses_store(job, store, members)


@on_ranks(3, over=TRANSPORTS, init=False)
def test_under_gloo_members_that_share_an_lccl_group_need_no_store(job):
    job.init("gloo", store=(store := job.tcp_store()))
    assert uses_store(job, store, [0, 2])
    assert not uses_store(job, store, [0, 2])
    assert uses_store(job, store, [0, 1, 2])
    assert not uses_store(job, store, [1, 2])


@on_ranks(3, over=["shm", "mixed"], init=False)
def test_under_gloo_a_shrunk_group_is_shared_too(job):
    job.init("gloo", store=(store := job.tcp_store()))
    lccl.shrink(dist.new_group(backend="lccl"))
    assert not uses_store(job, store, [1, 2])


@on_ranks(3, over=["shm", "mixed"], init=False)
def test_under_gloo_one_member_has_destroyed_the_shared_group(job):
    job.init("gloo", store=(store := job.tcp_store()))
    shared = dist.new_group(backend="lccl")
    if job.rank == 2:
        dist.destroy_process_group(shared)
    with takes():
        assert uses_store(job, store, [0, 1, 2])


@on_ranks(4, init=False)
def test_a_group_with_another_jobs_ranks_is_not_shared(job):
    """Ranks 0 and 1 are one job, 2 and 3 another. Each also has a group with one of the other's."""
    rank, first = job.rank & 1, job.rank & 2
    Job(rank, 2, job.folder).init("gloo", store=f"job{first}")
    store = dist.FileStore(str(job.folder / f"across{job.rank in (0, 3)}"))
    dist.distributed_c10d._new_process_group_helper(
        2, rank, [], "lccl", store, "across", timeout=timedelta(seconds=30)
    )
    gathered = [torch.empty(1), torch.empty(1)]
    dist.all_gather(gathered, torch.tensor([float(job.rank)]), dist.new_group(backend="lccl"))
    assert torch.cat(gathered).tolist() == [first, first + 1]


@on_ranks(3, over=["shm", "tcp"])
def test_a_new_group_that_times_out_leaves_the_default_one_usable(job):
    if job.rank == 0:
        with pytest.raises(dist.DistStoreError, match="rank 1"):
            dist.new_group([0, 1], timeout=timedelta(seconds=0.5))
    assert_usable()


@on_ranks(1, init=False)
def test_a_store_with_slow_reads(job):
    class Slow(PythonStore):
        def get(self, key):
            time.sleep(0.4)
            return super().get(key)

    with takes():
        sum_among_threads(Slow(), stagger=0.6)


@on_ranks(1, init=False)
def test_a_failing_store_gives_its_reason(job):
    class Broken(PythonStore):
        def fail(self, *_):
            raise OSError("the disk is on fire")

        set = add = check = fail

    store = Broken()
    with pytest.raises(dist.DistStoreError, match="the disk is on fire"):
        dist.init_process_group("lccl", store=store, rank=0, world_size=2)


@on_ranks(2, init=False)
def test_destroying_and_starting_again_on_one_tcp_store(job):
    store = job.tcp_store()
    for _ in range(4):
        job.init(store=store)
        assert_usable()
        assert_usable(dist.new_group())
        dist.destroy_process_group()


@on_ranks(2)
def test_a_destroyed_group_says_so(job):
    group = dist.new_group()
    dist.destroy_process_group(group)
    with pytest.raises(dist.DistBackendError, match="destroyed"):
        group.allreduce([torch.ones(1)])
    assert_usable()


@on_ranks(2, init=False)
def test_debug_level_detail(job):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    job.init()
    assert backend_of().wrapped_pg.name() == "lccl"
    assert_usable()
    dist.barrier(async_op=True).wait()
    with pytest.raises(RuntimeError, match="mismatch"):
        dist.all_reduce(torch.ones(1 + job.rank))


@pytest.mark.skipif(
    not hasattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS"), reason="not in this torch"
)
@on_ranks(2)
def test_torchs_flight_recorder_is_attached_only_on_request(job):
    recorded = dist.distributed_c10d._world.pg_flight_recorder_hooks
    assert dist.group.WORLD not in recorded
    os.environ["TORCH_FR_BUFFER_SIZE"] = "100"
    group = dist.new_group()
    assert group in recorded
    assert_usable(group)
    dist.barrier(group, async_op=True).wait()
    dist.destroy_process_group()


@on_ranks(4)
def test_split(job):
    world = dist.group.WORLD
    members = [0, 3] if job.rank in (0, 3) else [1]
    group = world.split_group(members, timeout=timedelta(seconds=44), group_name="first")
    if job.rank == 2:
        assert group is None
    else:
        assert_members(group, members)
        assert backend_of(group).options._timeout == timedelta(seconds=44)
        alone = group.split_group([group.rank()], group_name="second")
        assert backend_of(alone).options.global_ranks_in_group == [job.rank]
    assert backend_of().options._timeout != timedelta(seconds=44)
    assert_usable()


@pytest.mark.skipif(TORCH < (2, 16), reason="torch may insist on an accelerator")
@on_ranks(3, init=False)
def test_split_group_and_new_group_with_a_bound_device(job):
    url, device = (job.folder / "store").as_uri(), torch.device("cpu", 0)
    dist.init_process_group("lccl", url, rank=job.rank, world_size=3, device_id=device)
    for group, members in [
        (dist.split_group(split_ranks=[[2, 0]]), [2, 0]),
        (dist.new_group([1, 2]), [1, 2]),
    ]:
        if job.rank in members:
            assert_members(group, members)


@on_ranks(2, over=["shm", "tcp"])
def test_groups_come_and_go_without_leaking(job):
    def use(rounds):
        for _ in range(rounds):
            group = dist.new_group()
            dist.all_reduce(torch.ones(100_000), group=group, async_op=True).get_future().wait()
            dist.destroy_process_group(group)

    def holdings():
        gc.collect()
        return (
            len(os.listdir("/proc/self/fd")),
            len(os.listdir("/proc/self/task")),
            Path("/proc/self/maps").read_text().count("\n"),
            int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20,
        )

    use(10)
    before = holdings()
    use(100)
    slack = (4, 10, 70, 30)  # Descriptors, threads, mappings and MiB.
    eventually(lambda: all(n <= b + s for n, b, s in zip(holdings(), before, slack, strict=True)))
