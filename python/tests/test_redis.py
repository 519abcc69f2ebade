"""lccl.RedisStore and init_method="redis://...", against a real server."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import lccl
from oracle import sample
from ranks import PATIENCE, Job, assert_usable, eventually, on_ranks, run_ranks, takes

PASSWORD = "open-sesame"
SECOND = timedelta(seconds=1)
DATABASES = itertools.count(1)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def redis_server(folder: Path, settings: dict[str, object]) -> Iterator[None]:
    if not shutil.which("redis-server"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not on PATH")
    log = folder / "log"
    log.touch()
    settings = {"bind": "127.0.0.1", "save": "", "requirepass": PASSWORD, **settings}
    arguments = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    with subprocess.Popen(["redis-server", *arguments, "--logfile", log], cwd=folder) as server:
        try:
            eventually(lambda: "Ready to accept connections" in log.read_text())
            yield
        finally:
            server.kill()


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    number = free_port()
    with redis_server(tmp_path_factory.mktemp("redis"), {"port": number, "databases": 1000}):
        yield number


@pytest.fixture
def shared_url(port: int) -> str:
    """A URL with no namespace, of a database that no other test has used."""
    return f"redis://:{PASSWORD}@127.0.0.1:{port}/{next(DATABASES)}"


@pytest.fixture
def url(port):
    return f"redis://:{PASSWORD}@127.0.0.1:{port}/0?namespace={uuid.uuid4().hex}"


def join(job, url, seconds=PATIENCE):
    dist.init_process_group("lccl", url, seconds * SECOND, world_size=job.world, rank=job.rank)


@on_ranks(1, init=False)
def test_the_store_answers_as_torchs_own_does(job, url):
    def answers(store):
        store.set("text", "one")
        store.set("empty", "")
        store.set("bytes", bytes(range(256)))
        store.append("text", "two")
        for part in ["x", "x", "", "xx"]:
            store.append("equal", part)
        store.multi_set(["a", "ü *"], ["1", "2"])
        store.wait(["a", "text"])
        return [
            store.multi_get(["text", "equal", "empty", "bytes", "ü *"]),
            store.has_extended_api(),
            [store.add("count", 5), store.add("count", -7), store.get("count")],
            [store.check(["a", "text"]), store.check(["a", "absent"])],
            [store.compare_set("swap", *pair) for pair in ["xy", ("", "p"), "qr", "ps"]],
            [store.delete_key("a"), store.delete_key("a"), store.check(["a"])],
            store.clone().get("swap"),
            dist.PrefixStore("prefix", store).add("count", 1),
        ]

    store = lccl.RedisStore(url, timeout=30 * SECOND)
    assert isinstance(store, dist.Store)
    assert store.timeout == 30 * SECOND
    assert answers(store) == answers(dist.HashStore())
    with pytest.raises(NotImplementedError):
        store.num_keys()
    with pytest.raises(ValueError, match="NUL"):
        store.set("a\0b", "value")
    for keys, values in [(["c", "d"], ["1"]), (["c"], ["1", "2"]), (["c", "\0"], ["1", "2"])]:
        with pytest.raises(ValueError, match="lccl"):
            store.multi_set(keys, values)
    assert not store.check(["c"])


@pytest.mark.parametrize("kind", ["redis", "survivors"])
@on_ranks(3)
def test_equal_values_that_ranks_append_are_all_kept(job: Job, url: str, kind: str) -> None:
    store = lccl.RedisStore(url) if kind == "redis" else lccl.shrink().get_group_store()
    for _ in range(30):
        store.append("log", "ab")
    dist.barrier()
    assert store.get("log") == b"ab" * 90


@on_ranks(1, init=False, exits=True)
def test_waits_end_with_the_key_a_timeout_or_ctrl_c(job, url):
    store = lccl.RedisStore(url)
    threading.Timer(0.3, store.set, ["late", "here"]).start()
    assert store.get("late") == b"here"
    with takes(at_least=0.3), pytest.raises(dist.DistStoreError, match="never"):
        store.wait(["never"], 0.3 * SECOND)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with takes(), pytest.raises(KeyboardInterrupt):
        store.get("never")
    assert store.add("still usable", 1) == 1


@on_ranks(1, init=False)
def test_ctrl_c_ends_the_wait_for_a_silent_server(job):
    connect = lccl.RedisStore
    with socket.create_server(("127.0.0.1", 0)) as silent:
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with takes(), pytest.raises(KeyboardInterrupt):
            connect(f"redis://127.0.0.1:{silent.getsockname()[1]}/0")


@on_ranks(1, init=False)
def test_passwords_are_never_shown(job, url):
    assert PASSWORD not in repr(lccl.RedisStore(url))
    for kind, call in [
        (dist.DistStoreError, lambda: lccl.RedisStore(url.replace(PASSWORD, PASSWORD * 2), SECOND)),
        (dist.DistStoreError, lambda: join(job, url.replace("redis:", "rediss:"), 1)),
        (ValueError, lambda: lccl.RedisStore(url.replace("/0?", "/zero?"))),
        (ValueError, lambda: lccl.RedisStore(url.replace("redis:", "tcp:"))),
        (ValueError, lambda: dist.init_process_group("lccl", url + "&rank=x&world_size=1")),
        (TypeError, lambda: lccl.RedisStore(url, timeout=[])),
    ]:
        with pytest.raises(kind, match="lccl") as caught:
            call()
        assert PASSWORD not in str(caught.value)


@pytest.mark.parametrize("source", ["query", "environment"])
@on_ranks(2, init=False)
def test_rank_and_world_size_need_not_be_arguments(job, url, source):
    os.environ.pop("RANK", None)
    with pytest.raises(ValueError, match="RANK"):
        dist.init_process_group("lccl", url)
    if source == "query":
        url += f"&rank={job.rank}&world_size=2"
    else:
        os.environ.update(RANK=str(job.rank), WORLD_SIZE="2")
    dist.init_process_group("lccl", url)
    assert (dist.get_rank(), dist.get_world_size()) == (job.rank, 2)
    assert_usable()


@on_ranks(1, init=False)
def test_the_password_may_come_from_the_environment(job: Job, url: str) -> None:
    bare = url.replace(f":{PASSWORD}@", "")
    with pytest.raises(dist.DistStoreError, match="NOAUTH"):
        lccl.RedisStore(bare)
    os.environ["LCCL_REDIS_PASSWORD"] = PASSWORD + "\n"  # After lccl was loaded.
    lccl.RedisStore(f" {bare}\n").set("key", "value")
    assert lccl.RedisStore(url).get("key") == b"value"
    join(job, bare + " ")
    assert_usable()


def join_through(way: str, job: Job, url: str, seconds: float = PATIENCE) -> None:
    if way == "init_method":
        join(job, url, seconds)
    else:
        job.init(store=dist.PrefixStore("mine", lccl.RedisStore(url)), timeout=seconds)


@pytest.mark.parametrize("way", ["init_method", "store"])
@on_ranks(4, init=False)
def test_jobs_that_start_together_keep_their_own_ranks(job: Job, shared_url: str, way: str) -> None:
    # The first two to come are rank 0 of one job and rank 1 of the other.
    run, rank = [(1, 0), (100, 1), (100, 0), (1, 1)][job.rank]
    os.environ.update(TORCHELASTIC_RUN_ID=str(run), MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    lccl.RedisStore(shared_url)
    job.meet("loaded")
    time.sleep(0.5 * (job.rank // 2))
    join_through(way, Job(rank, 2, job.folder), shared_url)
    total = torch.tensor(run)
    dist.all_reduce(total)
    assert total == 2 * run


@on_ranks(4, init=False)
def test_prefixes_keep_groups_of_one_job_apart(job: Job, url: str) -> None:
    pair, rank = divmod(job.rank, 2)
    store = dist.PrefixStore("outer", dist.PrefixStore(str(pair), lccl.RedisStore(url)))
    Job(rank, 2, job.folder).init(store=store)
    total = torch.tensor(pair)
    dist.all_reduce(total)
    assert total == 2 * pair


@pytest.mark.parametrize("way", ["init_method", "store"])
@on_ranks(2, init=False)
def test_ranks_of_different_jobs_are_told_why_they_did_not_meet(
    job: Job, shared_url: str, port: int, way: str
) -> None:
    os.environ["SLURM_JOB_ID"] = str(job.rank)
    words = f'rank {1 - job.rank}.*SLURM_JOB_ID="{job.rank}".*LCCL_JOB_ID'
    with pytest.raises(dist.DistStoreError, match=words):
        join_through(way, job, shared_url, 1)
    job.meet("failed")
    os.environ["LCCL_JOB_ID"] = "ours"
    join_through(way, job, shared_url)
    assert_usable()

    # Nothing that the meetings left, the failed one included, stays for ever.
    script = (
        "local n = 0 for _, key in ipairs(redis.call('keys', '*')) do "
        "if redis.call('ttl', key) == -1 then n = n + 1 end end return n"
    )
    with socket.create_connection(("127.0.0.1", port)) as admin, admin.makefile("rb") as replies:
        database = shared_url.rpartition("/")[2]
        admin.sendall(f'AUTH {PASSWORD}\nSELECT {database}\nEVAL "{script}" 0\n'.encode())
        assert [replies.readline() for _ in range(3)] == [b"+OK\r\n", b"+OK\r\n", b":0\r\n"]


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="not in this torch")
@on_ranks(2, init=False)
def test_reconfigure_joins_ranks_of_different_launchers(job: Job, shared_url: str) -> None:
    os.environ["SLURM_JOB_ID"] = str(job.rank)
    job.init(store=lccl.RedisStore(shared_url), enable_reconfigure=True)
    job.post(f"handle-{job.rank}", dist._get_reconfigure_handle())
    dist._reconfigure(1, [job.read(f"handle-{rank}") for rank in range(2)]).wait()
    assert_usable()


def test_certificates_named_after_loading_are_trusted(tmp_path: Path) -> None:
    if not shutil.which("openssl"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("openssl is not on PATH")
    certificate, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    url = f"rediss://:{PASSWORD}@127.0.0.1:{port}"

    def connect(job: Job) -> None:
        for variable, path in [("SSL_CERT_FILE", certificate), ("SSL_CERT_DIR", tmp_path)]:
            with pytest.raises(dist.DistStoreError, match="unknown authority"):
                lccl.RedisStore(url)
            os.environ[variable] = str(path)
            assert lccl.RedisStore(url).add(variable, 1) == 1
            del os.environ[variable]

    files = {"tls-cert-file": certificate, "tls-key-file": key}
    with redis_server(tmp_path, {"port": 0, "tls-port": port, "tls-auth-clients": "no", **files}):
        run_ranks(connect, 1, init=False)


def test_keys_of_earlier_jobs_confuse_nobody(url):
    def give_up_on_rank_1(job):
        if job.rank != 1:
            with pytest.raises(dist.DistStoreError, match="rank 1 did not come"):
                join(job, url, 1)

    def run(job):
        os.environ["TORCH_DIST_INIT_BARRIER"] = "1"
        for _ in range(2):
            join(job, url)
            store = dist.distributed_c10d._get_default_store()
            assert store.add(f"visits of {job.rank}", 1) == 1
            assert_usable(dist.new_group(backend="gloo"))
            assert_usable()
            dist.destroy_process_group()

    for body in (run, give_up_on_rank_1, run):
        run_ranks(body, 3, init=False)


@on_ranks(2, init=False)
def test_ddp_trains(job, url):
    def train(model, ranks):
        for step in range(3):
            model.zero_grad()
            for rank in ranks:
                (model(sample((4, 6), step, rank)).square().mean() / len(ranks)).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.sub_(0.1 * parameter.grad)
        return list(model.parameters())

    def make_model(seed):
        torch.manual_seed(seed)
        return torch.nn.Linear(6, 3)

    join(job, url)
    got = train(torch.nn.parallel.DistributedDataParallel(make_model(job.rank)), [job.rank])
    torch.testing.assert_close(got, train(make_model(0), [0, 1]))
