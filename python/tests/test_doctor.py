"""`lccl doctor`, on an installation that is sound, and on some that are broken on purpose."""

import os
import re
import resource
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

import lccl
from lccl._cli.main import main

COMMAND = Path(sys.executable).with_name("lccl")


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("LCCL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def doctor(monkeypatch, capfd):
    def run(status, **settings):
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(sys, "argv", ["lccl", "doctor"])
        got = main()
        shown = "".join(capfd.readouterr())
        assert got == status, shown
        return words(shown)

    return run


def words(text):
    return " ".join(text.split())


def doctor_of(folder):
    """Run the command, where it must fail, with what is in `folder` before what is installed."""
    environment = {**os.environ, "PYTHONPATH": str(folder), "LCCL_SECRET": "swordfish"}
    done = subprocess.run(
        [COMMAND, "doctor"], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 1, done.stdout + done.stderr
    assert "swordfish" not in done.stdout + done.stderr
    assert "Failures: " in done.stdout, done.stderr
    return words(done.stdout)


def test_the_version(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["lccl", "--version"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert capsys.readouterr().out == f"lccl {version('lccl')}\n"


def test_a_sound_installation(doctor, tmp_path):
    (tmp_path / "libnccl.so.2").touch()  # Were it loaded, that would fail.
    traces = tmp_path / "not/yet"
    shown = doctor(0, LD_LIBRARY_PATH=tmp_path, LCCL_TRACE_DIR=traces, LCCL_HEARTBEAT_TIMEOUT=30)

    go = subprocess.check_output(["go", "env", "GOVERSION"], cwd=Path(__file__).parent, text=True)
    assert f"built with {go.strip()}" in shown
    assert f"ok torch {torch.__version__}" in shown
    assert re.search(r"ok shim compiled here: /.*?/lccl/torch-\S+\.so ", shown)
    if {"avx2", "f16c", "fma"} <= set(Path("/proc/cpuinfo").read_text().split()):
        assert "ok kernels AVX" in shown
    assert "interface lo 127.0.0.1/8" in shown
    assert f"ok LCCL_HEARTBEAT_TIMEOUT 30 ok LCCL_TRACE_DIR {traces}" in shown
    assert not traces.parent.exists()
    assert ("GPUs none" in shown) == (torch.cuda.device_count() == 0)
    assert f"NCCL {tmp_path}/libnccl.so.2" in shown
    assert "ok shared memory every result was right ok loopback TCP every result was right" in shown


def test_the_topology_is_shown(tmp_path):
    build = ["go", "run", "./internal/gpusim/build", tmp_path, "libnvidia-ml.so.1"]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True)
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    shown = words(subprocess.check_output([COMMAND, "doctor"], env=environment, text=True))
    assert "driver version 580.0" in shown
    assert (
        "ok GPU 0 Double, GPU-51515151-5151-5151-5151-000000000000 NVLink to GPU 1 "
        "peer access over PCIe to GPU 2 no peer access to GPU 3 ok GPU 1"
    ) in shown
    assert "no peer access to GPU 0, 1, 2" in shown


def test_every_bad_setting_is_named_and_no_secret_is_shown(doctor):
    bad = {
        "LCCL_TRANSPORT": "pigeon",
        "LCCL_TLS": "maybe",
        "LCCL_DEBUG": "2",
        "LCCL_CUDA_BACKEND": "mpi",
        "LCCL_BLOCKING_WAIT": "later",
        "LCCL_NVSHMEM_RESERVE_MB": "much",
        "LCCL_HEARTBEAT_TIMEOUT": "soon",
        "LCCL_SOCKET_IFNAME": "nonesuch0",
        "LCCL_TRACE_DIR": f"{__file__}/traces",
    }
    others = {"LCCL_SECRET": "swordfish", "LCCL_SECERT": "swordfish", "LCCL_HOST_ID": "a\x1b[2J"}
    shown = doctor(1, **bad, **others)
    for name, value in bad.items():
        assert f'FAIL {name} {name} is "{value}"' in shown
    assert f"Failures: {len(bad)}." in shown
    assert "warn LCCL_SECERT is not one of lccl's settings Did you mean LCCL_SECRET?" in shown
    assert "ok LCCL_SECRET set (not shown)" in shown
    assert "swordfish" not in shown
    assert r"ok LCCL_HOST_ID a\x1b[2J" in shown


def test_a_shim_that_cannot_be_compiled(doctor, tmp_path):
    shown = doctor(1, XDG_CACHE_HOME=tmp_path, CXX="no-such-compiler")
    assert re.search(r"FAIL shim .* 'no-such-compiler', which is not a program. Correct CXX", shown)
    assert "ok shared memory usable" in shown
    assert "loopback TCP not run" in shown


def test_a_self_test_that_fails(doctor, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # The limit would cut those files short.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limits[1]))
    try:
        shown = doctor(1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "warn file size at most 64 KiB" in shown
    assert re.search(
        r"Transports FAIL shared memory [\w :]+ file too large Check the limits", shown
    )
    assert re.search(r"Self-test, with two ranks FAIL shared memory .* Check the limits", shown)


@pytest.mark.parametrize(
    ("kept", "message"), [(10, "cannot load its core"), (8192, "its process died of signal")]
)
def test_a_library_that_is_cut_short_and_a_torch_that_is_broken(tmp_path, kept, message):
    shutil.copytree(Path(lccl.__file__).parent, tmp_path / "lccl")
    os.truncate(tmp_path / "lccl/lib/liblccl.so", kept)
    (tmp_path / "torch.py").write_text("raise OSError('libtorch.so is missing')")
    shown = doctor_of(tmp_path)
    assert f"FAIL library {message}" in shown
    assert "FAIL torch cannot be imported: libtorch.so is missing Install torch" in shown
    assert "LCCL_SECRET set, and not checked" in shown
    assert "cores usable" in shown
