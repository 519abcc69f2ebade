"""What the machine takes away: descriptors, memory, threads, the store and the network."""

import contextlib
import ctypes
import itertools
import os
import resource
import shutil
import signal
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

import lccl
from ranks import TRANSPORTS, assert_usable, backend_of, blaming, on_ranks, run_ranks, takes

_CLONE_NEWNET = 0x40000000
_NOBODY = 65534


@contextlib.contextmanager
def limited(what, amount):
    before = resource.getrlimit(what)
    resource.setrlimit(what, (amount, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(what, before)


def out_of_descriptors(spare=0):
    """Unlike a limit of 0, this leaves poll working, which takes no more than the limit."""
    os.close(lowest_free := os.dup(0))
    return limited(resource.RLIMIT_NOFILE, lowest_free + spare)


@pytest.mark.parametrize(
    ("what", "cause"),
    [
        (resource.RLIMIT_NOFILE, "too many open files"),
        (resource.RLIMIT_FSIZE, "shared memory: file too large"),
    ],
    ids=["descriptors", "memory"],
)
@on_ranks(3, over=TRANSPORTS, init=False)
def test_a_group_that_the_system_cannot_afford_says_why(job, what, cause):
    job.init(store=job.tcp_store())  # Unlike a FileStore, it opens and writes no file.
    assert_usable()
    with limited(what, 0), takes(), pytest.raises(dist.DistBackendError, match=cause):
        dist.new_group(timeout=timedelta(seconds=2))
    job.meet("failed")
    assert_usable()
    assert_usable(dist.new_group())


@pytest.mark.parametrize("late", [False, True], ids=["on time", "late"])
@on_ranks(3, over=["tcp", "mixed"], init=False)
def test_a_new_group_that_one_rank_cannot_afford_spares_the_default_one(job, late):
    job.init(store=job.tcp_store())
    assert_usable()
    starved = 1.5  # A listener gives up on a call that it cannot take for a second.
    with out_of_descriptors() if job.rank == 2 else contextlib.nullcontext():
        time.sleep(starved if late and job.rank == 2 else 0)
        with takes(), pytest.raises(dist.DistBackendError, match=r"rank 2.*too many open files"):
            dist.new_group()
        time.sleep(0 if late else starved)
    job.meet("failed")
    assert_usable()
    assert_usable(dist.new_group())


@pytest.mark.parametrize("source", [0, None], ids=["from one rank", "from any"])
@on_ranks(2, over=["tcp"], init=False)
def test_a_call_that_cannot_be_taken_fails_only_its_own_group(job, source):
    job.init(store=job.tcp_store())
    group, tensor = dist.new_group(), torch.ones(1)
    assert_usable()
    with out_of_descriptors() if job.rank == 1 else contextlib.nullcontext():
        with takes(), pytest.raises(dist.DistBackendError, match=r"rank 1.*too many open files"):
            dist.recv(tensor, source, group) if job.rank == 1 else dist.send(tensor, 1, group)
        time.sleep(1.5)
    job.meet("failed")
    assert_usable()


def writes_made():
    return int(Path("/proc/self/io").read_text().split("syscw:")[1].split()[0])


@on_ranks(2, over=["tcp"], init=False)
def test_a_link_that_lacks_a_descriptor_waits_for_it_without_spinning(job):
    job.init(store=job.tcp_store())
    assert_usable()
    tensor = torch.full((1,), float(job.rank))
    if job.rank == 0:
        job.expect("limited")
        dist.send(tensor, 1)
        return
    before = writes_made()
    with out_of_descriptors(spare=1):  # Enough to take a call, but not to keep it.
        job.announce("limited")
        time.sleep(1.5)
    writes = writes_made() - before
    dist.recv(tensor, 0)
    assert tensor.item() == 0
    assert writes < 200  # A handshake takes a few, and the pauses between calls double.


def status_field(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return dict(line.split(":", 1) for line in lines)[name].split()[0]


def address_space(more_mib):
    return limited(resource.RLIMIT_AS, (int(status_field("VmSize")) << 10) + (more_mib << 20))


@contextlib.contextmanager
def no_more_threads():
    """RLIMIT_NPROC does not bind root, who becomes another user for all but files."""
    root = os.getuid() == 0
    if root:
        os.setresuid(_NOBODY, _NOBODY, 0)
        ctypes.CDLL(None).setfsuid(0)
    try:
        with limited(resource.RLIMIT_NPROC, 1):
            yield
    finally:
        if root:
            os.setresuid(0, 0, 0)


@pytest.mark.parametrize(
    ("limit", "name"),
    [
        (lambda: address_space(16), r"ulimit -v \(RLIMIT_AS\) is \d+"),
        (lambda: address_space(512), r"ulimit -v \(RLIMIT_AS\) is \d+"),
        (lambda: address_space(1300), r"ulimit -v \(RLIMIT_AS\) is \d+"),
        (no_more_threads, r"ulimit -u \(RLIMIT_NPROC\), which is 1, or the cgroup's pids\.max"),
    ],
    ids=["no room to load", "512 MiB", "1300 MiB", "threads"],
)
@on_ranks(2, init=False)
def test_a_limit_that_leaves_no_room_to_start_is_named(job, limit, name):
    with limit(), pytest.raises(RuntimeError, match=name):
        job.init(store="first")
    assert status_field("Threads") == "1"
    job.init()
    assert_usable()


@pytest.mark.parametrize("mib", [1536, 1700, 2048, 4096])
def test_a_small_job_runs_in_limited_address_space_or_is_refused(mib):
    def attempt(job):
        tensor = torch.ones(1 << 20)
        with address_space(mib):
            try:
                job.init(timeout=3 if mib < 2048 else 60)
            except RuntimeError as error:
                return str(error)
            dist.all_reduce(tensor, async_op=True).wait()
        assert tensor.eq(2).all()
        return ""

    errors = run_ranks(attempt, init=False)
    if mib >= 2048 or not any("ulimit -v" in error for error in errors):
        assert errors == ["", ""]


@on_ranks(3, over=TRANSPORTS)
def test_a_group_has_its_threads_from_the_start(job):
    groups = [dist.group.WORLD, dist.new_group(), dist.new_group()]
    after, before = (job.rank + 1) % 3, (job.rank - 1) % 3
    three, tensors, works = torch.full((20_000,), 3.0), [], []
    with no_more_threads():
        for group, tag in itertools.product(groups, range(60)):
            tensors += [torch.zeros(20_000), torch.ones(20_000)]
            works.append(dist.irecv(tensors[-2], before, group, tag))
            works.append(dist.all_reduce(tensors[-1], group=group, async_op=True))
        # Each of these callbacks holds a thread while it waits for the GIL.
        futures = [work.get_future().then(lambda _: None) for work in works]
        sends = [dist.isend(three, after, *pair) for pair in itertools.product(groups, range(60))]
        for pending in futures + sends:
            pending.wait()
    assert all(tensor.eq(3).all() for tensor in tensors)


@on_ranks(1)
def test_a_group_whose_threads_cannot_start_is_refused(job):
    with no_more_threads(), pytest.raises(dist.DistBackendError, match="ulimit -u"):
        dist.new_group()
    assert_usable()
    assert_usable(dist.new_group())


@on_ranks(2, init=False)
def test_the_processs_limits_and_signals_stay_as_they_were(job):
    faults = sum(1 << number - 1 for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE))
    glibcs = 0b11 << 31  # It takes these two for itself when the first thread starts.

    def state():
        caught = int(status_field("SigCgt"), 16) & ~faults & ~glibcs
        limits = Path("/proc/self/limits").read_text()
        return limits, caught, int(status_field("SigIgn"), 16) & ~glibcs, status_field("SigBlk")

    urgent = []
    signal.signal(signal.SIGURG, lambda *_: urgent.append(True))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    with limited(resource.RLIMIT_NOFILE, 300):
        before = state()
        job.init()
        assert_usable()
        assert state() == before
        assert subprocess.check_output(["sh", "-c", "ulimit -n"]) == b"300\n"
    assert signal.sigtimedwait([signal.SIGCHLD], 10).si_code == os.CLD_EXITED
    signal.raise_signal(signal.SIGURG)
    assert urgent == [True]


@on_ranks(4, over=["shm", "tcp"], init=False, lost=[0])
def test_a_store_that_has_gone_away(job):
    job.init(store=job.tcp_store())
    others, bystander = dist.new_group([1, 2]), dist.new_group([1, 3])
    job.kill(0)
    if job.rank != 3:
        assert_usable(again := dist.new_group([1, 2]))
        assert_usable(others)
        for group in (others, again):
            dist.destroy_process_group(group)
        if os.environ["LCCL_TRANSPORT"] == "shm":  # On one host, even a failed group will do.
            assert_usable(dist.new_group([1, 2]))
        else:
            gone = pytest.raises(dist.DistStoreError, match=r"(?i)store.*(connection|pipe)")
            with takes(), gone:
                dist.new_group([1, 2])
    if job.rank != 2:
        assert_usable(bystander)


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def namespaces():
    probe = "unshare --net ip link add name left type veth peer name right"
    if not shutil.which("unshare") or subprocess.run(probe.split(), check=False).returncode != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "making network namespaces needs root, unshare and iproute2's ip"
        )


def move_to_two_hosts(job):
    """Give ranks 0 and 1 one network namespace, and rank 2 another, with a cable between."""
    libc = ctypes.CDLL(None)
    if job.rank != 1:
        assert libc.unshare(_CLONE_NEWNET) == 0
    job.meet("moved")
    if job.rank == 0:
        ip(f"link add name cable type veth peer name cable netns {job.pid_of(2)}")
    elif job.rank == 1:
        with open(f"/proc/{job.pid_of(0)}/ns/net") as namespace:
            assert libc.setns(namespace.fileno(), _CLONE_NEWNET) == 0
    job.meet("cabled")
    if job.rank != 1:
        ip(f"address add 192.0.2.{job.rank + 1}/24 dev cable")
        ip("link set dev cable up")
        ip("link set dev lo up")
    job.meet("up")
    os.environ.update(LCCL_SOCKET_IFNAME="cable", LCCL_TRANSPORT="auto")


@pytest.mark.usefixtures("namespaces")
@on_ranks(3, init=False)
def test_a_host_is_cut_off_and_only_the_majority_goes_on(job):
    move_to_two_hosts(job)
    os.environ["LCCL_HEARTBEAT_TIMEOUT"] = "2"
    job.init()
    assert_usable()
    job.meet("ready")
    if job.rank == 2:
        ip("link set dev cable down")
    job.meet("cut")
    with takes(), blaming("[01]" if job.rank == 2 else 2, dist.DistNetworkError):
        dist.all_reduce(torch.ones(100_000))
    assert backend_of().get_error() == ErrorType.REMOTE_ERROR

    if job.rank == 2:
        with takes(), pytest.raises(dist.DistBackendError, match="too few ranks came"):
            lccl.shrink(timeout=timedelta(seconds=2))
    else:
        lccl.shrink(timeout=timedelta(seconds=2))
        assert lccl.original_ranks() == [0, 1]
        assert_usable()
