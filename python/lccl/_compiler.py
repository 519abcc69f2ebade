"""Compiles the shim against the running torch, with nothing but a C++ compiler."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from lccl import _native

# The minor releases of torch against whose headers `make check-shim` compiles the shim.
RELEASES = [(2, minor) for minor in range(11, 17)]

_QUOTED_LINES = 30
_COMPILER_ADVICE = "Set CXX to g++ 11 or later, or to a clang++ as recent."
# What the shim needs of a compiler, with nothing of torch's or of lccl's.
_PROBE = """
#include <variant>
std::variant<int> known;
#if __cplusplus > 201703L
#include <concepts>
#include <span>
#endif
#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ < 11
#error this g++ is too old
#endif
"""


def _running_release() -> tuple[int, int]:
    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def flags(release: tuple[int, int] | None = None) -> list[str]:
    """Return the options that shape the binary, for the running torch unless another is named."""
    release = release or _running_release()
    return [
        "-std=c++20" if release >= (2, 12) else "-std=c++17",
        "-O2",
        "-fPIC",
        "-fvisibility=hidden",
        "-fvisibility-inlines-hidden",
        "-DNDEBUG",
        "-DTORCH_EXTENSION_NAME=_C",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]


class Compiler:
    """The user's C++ compiler. Creating one checks that it and the headers are there."""

    def __init__(self) -> None:
        self._command = _find_command()
        prefixes = _torch_prefixes()
        self._header_folders = [*_torch_headers(prefixes), _python_headers()]
        self._library_folders = [prefix / "lib" for prefix in prefixes]

    def build(self, sources: Path, header: Path, library: Path, scratch: Path) -> Path:
        """Compile the .cpp files in `sources`, and return the extension, which is in `scratch`."""
        options = [*flags(), "-I", str(header.parent)]
        for folder in self._header_folders:
            options += ["-isystem", str(folder)]

        objects = []
        for unit in sorted(sources.glob("*.cpp")):
            objects.append(str(scratch / f"{unit.stem}.o"))
            self._run([*options, "-c", str(unit), "-o", objects[-1]], scratch)

        extension = scratch / "shim.so"
        link = ["-shared", *objects, "-o", str(extension), str(library)]
        link += [f"-L{folder}" for folder in self._library_folders]
        link += ["-lc10", "-ltorch_cpu", "-ltorch_python"]
        # Loading needs no search path. This one shows auditwheel a prebuilt shim's liblccl.so.
        link += ["-Wl,--enable-new-dtags,-rpath,$ORIGIN/../lib"]
        self._run(link, scratch)
        return extension

    def _run(self, arguments: list[str], scratch: Path) -> None:
        result = self._attempt(arguments, scratch)
        if result.returncode != 0:
            lines = result.stdout.splitlines()
            first_error = next((n for n, line in enumerate(lines) if "error" in line), 0)
            raise RuntimeError(
                f"lccl: {shlex.join(self._command)} failed with status {result.returncode} on "
                f"lccl's C++ shim for torch {torch.__version__}. "
                f"{self._diagnose(result, scratch)} It said:\n"
                + "\n".join(lines[first_error : first_error + _QUOTED_LINES])
            )

    def _attempt(
        self, arguments: list[str], scratch: Path, source: str = ""
    ) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [*self._command, *arguments],
                input=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, "TMPDIR": str(scratch), "LC_ALL": "C"},
                errors="replace",
                check=False,
            )
        except OSError as error:
            advice = _lack_of_resources(str(error)) or _COMPILER_ADVICE
            name = shlex.join(self._command)
            raise RuntimeError(f"lccl: cannot run {name}: {error}. {advice}") from error

    def _diagnose(self, result: subprocess.CompletedProcess[str], scratch: Path) -> str:
        """Say what is at fault: the machine, the compiler, the release of torch, or lccl."""
        ending = signal.strsignal(-result.returncode) if result.returncode < 0 else ""
        if lack := _lack_of_resources(f"{result.stdout}\n{ending}"):
            return lack
        probe = [*flags(), "-fsyntax-only", "-x", "c++", "-"]
        if self._attempt(probe, scratch, _PROBE).returncode != 0:
            return f"It cannot compile a few lines of standard C++ either. {_COMPILER_ADVICE}"
        if _running_release() not in RELEASES:
            oldest, newest = ("{}.{}".format(*RELEASES[end]) for end in (0, -1))
            return (
                f"This lccl is checked against torch {oldest} to {newest}: "
                "install one of those, or a later lccl."
            )
        return (
            "The compiler works, so lccl's source does not fit this build of torch. "
            "That is a bug in lccl: please report it."
        )


def _lack_of_resources(output: str) -> str:
    """Return what the machine ran out of, if the compiler's output tells."""
    if re.search(r"out of memory|memory exhausted|allocate memory|failed to map|Killed", output):
        return f"It ran out of memory, of which it needs about 2 GiB.{_native.memory_limits()}"
    if "Resource temporarily unavailable" in output:
        return "It met the limit on processes: ulimit -u (RLIMIT_NPROC), or the cgroup's pids.max."
    if re.search("No space left|quota exceeded", output):
        return "The cache's disk is full: make room, or set XDG_CACHE_HOME to another folder."
    return ""


def _find_command() -> list[str]:
    chosen = os.environ.get("CXX", "").strip()
    if not chosen:
        for name in ("g++", "c++", "clang++"):
            if shutil.which(name):
                return [name]
        raise _missing("there is no C++ compiler on PATH", "Install g++, or name one in CXX")
    if shutil.which(chosen):
        return [chosen]
    try:
        words = shlex.split(chosen)  # Such as "ccache g++".
    except ValueError:
        words = []
    if words and shutil.which(words[0]):
        return words
    raise _missing(f"CXX is {chosen!r}, which is not a program", "Correct CXX, or unset it")


def _torch_prefixes() -> list[Path]:
    """Return where torch keeps include/ and lib/: pip in the package, conda in the environment."""
    package = Path(torch.__file__).absolute().parent
    environments = package.parents[3:4]  # Above lib/python3.x/site-packages.
    return [package, *(prefix for prefix in environments if (prefix / "include/ATen").is_dir())]


def _torch_headers(prefixes: list[Path]) -> list[Path]:
    folders = [prefix / "include" for prefix in prefixes]
    if not any(
        (folder / "torch/csrc/distributed/c10d/Backend.hpp").is_file() for folder in folders
    ):
        raise _missing(
            f"torch's C++ headers are not in {folders[0]}", "Install a torch that has them"
        )
    return [*folders, *(folder / "torch/csrc/api/include" for folder in folders)]


def _python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        raise _missing(
            f"Python.h is not in {folder}",
            f"Install Python's headers ({package} on Debian and Ubuntu, python3-devel on Fedora)",
        )
    return folder


def _missing(cause: str, advice: str) -> RuntimeError:
    return RuntimeError(
        f"lccl must compile its C++ shim once for torch {torch.__version__}, but {cause}. "
        f"{advice}; or install a wheel that `make wheel` built for this torch and Python."
    )
