"""Tests lccl on this host's GPUs, and holds its speed against the targets.

It runs from the pack that `make test-gpu-pack` makes. It needs a Python with torch 2.11 or later,
and a C++ compiler; it installs nothing, and uses no network but loopback.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PACK = Path(__file__).absolute().parent
# The variables that choose each backend. The native route gets room for the subgroups' teams.
BACKENDS = {
    **{name: {"LCCL_CUDA_BACKEND": name} for name in ("auto", "lccl", "nccl", "nvshmem")},
    "nvshmem-native": {
        "LCCL_CUDA_BACKEND": "nvshmem",
        "LCCL_NVSHMEM_NATIVE": "1",
        "NVSHMEM_MAX_TEAMS": "512",
    },
}
SUITES = ("conformance", "groups", "ddp", "fsdp2", "windows")
MOST_RANKS = 8
QUOTED_LINES = 25

# The targets.
SHARE_OF_COPY = 80
SMALL_BYTES = 256 << 10
SMALL_SPEEDUP = 2

PROBE = """
import json, pathlib, torch
names = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
print(json.dumps([torch.__version__, str(pathlib.Path(torch.__file__).parents[1]), names]))
"""

Environment = Mapping[str, str]


@dataclass
class Step:
    """Commands that run side by side, each with its own variables, and must all succeed."""

    name: str
    commands: Sequence[tuple[Sequence[object], Environment]]
    folder: Path = PACK


@dataclass
class Plan:
    """What there is to run, and where."""

    device: str
    ranks: int
    shared: bool
    scratch: Path
    results: Path
    steps: list[Step] = field(default_factory=list)

    def add(
        self, name: str, *command: object, folder: Path = PACK, variables: Environment | None = None
    ) -> None:
        """Add a step of one command."""
        self.steps.append(Step(name, [(command, variables or {})], folder))

    def add_go_tests(self, limit: float) -> None:
        """Add each package's tests, and the benchmark of the reduce kernel."""
        for tests in sorted(PACK.glob("go/**/tests")):
            name = f"go/{tests.parent.relative_to(PACK / 'go')}"
            chosen = "CUDA" if name == "go/backends/lccl" else ""  # Its others are for the host.
            options = ["-test.v", f"-test.run={chosen}", f"-test.timeout={0.9 * limit}s"]
            self.add(name, tests, *options, folder=tests.parent)
        benchmark = ["-test.run=^$", "-test.bench=ReduceBesideCopy", "-test.benchtime=20x"]
        self.add("bench/kernel", PACK / "go/backends/internal/ptx/tests", *benchmark)

    def add_suites(self, backend: str) -> None:
        """Add a job for each of the Python suites."""
        for suite in SUITES:
            store = (self.scratch / f"store-{backend}-{suite}").as_uri()
            program = [sys.executable, PACK / "python/gpu_rank.py", suite, self.device, store]
            commands = [
                ([*program, rank, self.ranks], self._variables(backend, rank))
                for rank in range(self.ranks)
            ]
            self.steps.append(Step(f"{suite}/{backend}", commands))

    def add_example(self) -> None:
        """Add a program as a user would start it."""
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={self.ranks}"]
        self.add("example", *torchrun, PACK / "python/experts.py", "--device", self.device)

    def add_benchmarks(self, backend: str) -> None:
        """Add `lccl bench`, which times torch's NCCL backend too."""
        for mode, options in [
            ("sync", ["--ops=all_reduce,all_gather,reduce_scatter,put,get"]),
            ("async", ["--async-op"]),
        ]:
            command = [sys.executable, "-m", "lccl", "bench", f"--device={self.device}", *options]
            command += [f"--ranks={self.ranks}", "--sizes=8,4K,64K,256K,25M"]
            command += [f"--json={self.results / f'bench-{backend}-{mode}.json'}"]
            self.add(f"bench/{backend}/{mode}", *command, variables=BACKENDS[backend])

    def _variables(self, backend: str, rank: int) -> Environment:
        variables = dict(BACKENDS[backend])
        if backend == "nccl" and self.shared:  # It refuses, unless it takes ranks for hosts.
            variables.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0")
        return variables


def run(step: Step, log: Path, limit: float) -> str | None:
    """Return what went wrong, if anything. No process outlives the step."""
    deadline = time.monotonic() + limit
    with log.open("w") as output, contextlib.ExitStack() as running:
        processes = []
        for command, variables in step.commands:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=step.folder,
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            running.callback(stop, process)
            processes.append(process)
        while True:
            statuses = [process.poll() for process in processes]
            if failures := [status for status in statuses if status]:
                return f"status {failures[0]}"
            if None not in statuses:
                return None
            if time.monotonic() > deadline:
                return f"not done in {limit:g} s"
            time.sleep(0.1)


def stop(process: "subprocess.Popen[bytes]") -> None:
    """End a process and its children, after a moment in which to show their stacks."""
    for ending in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, ending)
            process.wait(5)


def run_all(steps: Sequence[Step], results: Path, limit: float) -> list[str]:
    """Print a line for each step, and return the names of those that failed."""
    failed = []
    for step in steps:
        log, start = results / f"{step.name.replace('/', '-')}.log", time.monotonic()
        problem = run(step, log, limit)
        lines = log.read_text(errors="replace").splitlines()
        skipped = sum(line.lstrip().startswith("--- SKIP") for line in lines)
        note = f": {problem}" if problem else f" ({skipped} skipped)" if skipped else ""
        print(
            f"{'FAIL' if problem else 'ok':4} {time.monotonic() - start:4.0f} s  {step.name}{note}"
        )
        if problem:
            failed.append(step.name)
            print(*(f"     | {line}" for line in lines[-QUOTED_LINES:]), sep="\n")
        sys.stdout.flush()
    return failed


def verdict(target: str, met: bool | None, figures: str) -> str:
    """Return a line of the report."""
    outcome = {True: "met", False: "MISSED", None: "not measured"}[met]
    return f"{outcome:12}  {target}: {figures}"


def judge_kernel(output: str) -> str:
    """Judge the output of the reduce kernel's benchmark by its worst case."""
    target = f"the reduce kernel reaches {SHARE_OF_COPY}% of a device copy's bandwidth"
    shares = [float(share) for share in re.findall(r"([\d.]+) %-of-copy", output)]
    if not shares:
        return verdict(target, None, "its benchmark gave no figure")
    return verdict(
        target, min(shares) >= SHARE_OF_COPY, f"{min(shares):.0f}% to {max(shares):.0f}%"
    )


def judge_launches(name: str, report: Mapping[str, Any]) -> str:
    """Judge the host's time in a call, which ranks that share a GPU can measure too."""
    target = f"launching costs no more than on torch's NCCL backend ({name})"
    times = [result["launch_us"] for result in report["results"]]
    pairs = [(each["lccl"], each["NCCL"]) for each in times if "NCCL" in each]
    if not pairs:
        return verdict(target, None, "NCCL did not run")
    ours, theirs = max(pairs, key=lambda pair: pair[0] / pair[1])
    return verdict(target, ours <= theirs, f"at worst {ours:.1f} us against {theirs:.1f} us")


def judge_latency(report: Mapping[str, Any]) -> str:
    """Judge our own kernels' small all_reduce, but only between real peers."""
    target = f"all_reduce up to {SMALL_BYTES >> 10} KiB is {SMALL_SPEEDUP} times as fast as NCCL's"
    if report["gpus"]["count"] < report["ranks"]:
        return verdict(target, None, "the ranks share a GPU, whose times are not latencies")
    ratios = [
        result["timings"]["NCCL"]["median_us"] / result["timings"]["lccl"]["median_us"]
        for result in report["results"]
        if result["operation"] == "all_reduce"
        and result["bytes"] <= SMALL_BYTES
        and "NCCL" in result["timings"]
    ]
    if not ratios:
        return verdict(target, None, "NCCL did not run")
    return verdict(target, min(ratios) >= SMALL_SPEEDUP, f"{min(ratios):.2f} to {max(ratios):.2f}")


def judge(results: Path, passed: Sequence[str]) -> Iterator[str]:
    """Yield a line for each target that a step of this run has measured."""
    for name in passed:
        stem = results / name.replace("/", "-")
        if name == "bench/kernel":
            yield judge_kernel(stem.with_suffix(".log").read_text())
        elif name.startswith("bench/"):
            report = json.loads(stem.with_suffix(".json").read_text())
            yield judge_launches(name.removeprefix("bench/"), report)
            if name == "bench/lccl/sync":
                yield judge_latency(report)


def probe() -> tuple[str, Path, list[str]]:
    """Return torch's version, the folder that it is in, and the GPUs that it can use."""
    answer = subprocess.run(
        [sys.executable, "-c", PROBE], capture_output=True, text=True, check=False
    )
    if answer.returncode != 0:
        sys.exit(f"test-gpu: {sys.executable} cannot ask torch for its GPUs:\n{answer.stderr}")
    version, packages, names = json.loads(answer.stdout.splitlines()[-1])
    return version, Path(packages), names


def set_up(scratch: Path, packages: Path) -> None:
    """Unpack the wheel, and set what every step needs to find it and NVIDIA's libraries."""
    wheels = list(PACK.glob("lccl-*.whl"))
    if len(wheels) != 1:
        sys.exit(f"test-gpu: {PACK} is not a pack; run `make test-gpu` or `make test-gpu-pack`")
    with zipfile.ZipFile(wheels[0]) as wheel:
        wheel.extractall(scratch / "site")
    for variable, folders in {
        "PYTHONPATH": [scratch / "site"],
        "LD_LIBRARY_PATH": [packages / "nvidia" / name / "lib" for name in ("nccl", "nvshmem")],
    }.items():
        os.environ[variable] = ":".join(filter(None, [*map(str, folders), os.getenv(variable)]))
    os.environ.update(LCCL_TEST_GPU="real", LCCL_TEST_PYTHON=sys.executable, OMP_NUM_THREADS="1")
    for library in ("LCCL", "GLOO", "NCCL"):
        os.environ[f"{library}_SOCKET_IFNAME"] = "lo"
    os.environ["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] = "lo"


def parse() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", default="", metavar="REGEX", help="run the steps whose names match")
    add("--ranks", type=int, choices=range(2, MOST_RANKS + 1), help="default: one a GPU, or 2")
    add("--limit", type=float, default=600, help="seconds for each step (default: %(default)s)")
    add("--results", type=Path, default=PACK / "results", help="the folder for logs and figures")
    add("--probe", action="store_true", help="only fail if there is no GPU")
    add("--rehearse", action="store_true", help="try the Python suites on the CPU, with no GPU")
    return parser.parse_args()


def main() -> None:
    """Exit with status 0 only if every step passed. A missed target is reported, and passes."""
    args = parse()
    version, packages, gpus = probe()
    if not gpus and not args.rehearse:
        sys.exit(f"test-gpu: torch {version} finds no GPU here, so nothing has been tested.")
    if args.probe:
        return
    ranks = args.ranks or min(max(len(gpus), 2), MOST_RANKS)
    shared, results = ranks > len(gpus), args.results.absolute()
    place = f"{'sharing' if shared else 'on'} {len(gpus[:ranks])} x {', '.join(set(gpus))}"
    setting = f"torch {version}, {ranks} ranks {'on the CPU alone' if args.rehearse else place}"
    print(setting, flush=True)

    results.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="lccl-test-gpu-") as scratch:
        set_up(Path(scratch), packages)
        plan = Plan("cpu" if args.rehearse else "cuda", ranks, shared, Path(scratch), results)
        plan.add("doctor", sys.executable, "-m", "lccl", "doctor")
        plan.add_example()
        for backend in ("lccl",) if args.rehearse else BACKENDS:
            plan.add_suites(backend)
        if not args.rehearse:
            plan.add_go_tests(args.limit)
            for backend in list(BACKENDS)[1:]:
                plan.add_benchmarks(backend)
        steps = [step for step in plan.steps if re.search(args.only, step.name)]
        if not steps:
            sys.exit(f"test-gpu: --only matches none of {', '.join(s.name for s in plan.steps)}")
        compiling = [sys.executable, "-c", "import lccl._shim; lccl._shim.load()"]
        if run_all([Step("shim", [(compiling, {})])], results, args.limit):
            sys.exit(1)
        failed = run_all(steps, results, args.limit)

    lines = [setting, *judge(results, [step.name for step in steps if step.name not in failed])]
    lines.append(f"{len(steps) - len(failed)} of {len(plan.steps)} steps passed; see {results}")
    lines += [f"FAILED: {', '.join(failed)}"] * bool(failed)
    (results / "summary.txt").write_text("\n".join(lines) + "\n")
    print("", *lines, sep="\n")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
