"""Compiles the shim against the headers of every minor release of torch that lccl supports.

The headers come from torch's wheels, of which nothing else is kept or installed.

Usage: python build/check_shim.py FOLDER [RELEASE...]
"""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

from lccl import _compiler

ROOT = Path(__file__).absolute().parents[1]
HEADERS = "torch/include"


def fetch_headers(release: str, folder: Path) -> Path:
    """Return a folder with that release's headers. It is whole, or not there."""
    headers = folder / release
    if not headers.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--no-cache-dir"]
            pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
            subprocess.run([*pip, *download, "--dest", scratch, f"torch=={release}.*"], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(scratch, [n for n in wheel.namelist() if n.startswith(HEADERS)])
            Path(scratch, HEADERS).rename(headers)
    return headers


def compiles(release: tuple[int, int], headers: Path) -> bool:
    """Tell whether the shim compiles. The compiler says why not."""
    # A method that only some releases have cannot say `override`. This warning reports one whose
    # signature is not torch's. It is raised in torch's header, so that must not be a system header.
    options = ["-fsyntax-only", "-Werror=overloaded-virtual", *_compiler.flags(release)]
    for folder in (ROOT / "capi", headers, headers / "torch/csrc/api/include"):
        options += ["-I", str(folder)]
    options += ["-isystem", sysconfig.get_path("include")]
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    units = (ROOT / "python/lccl/csrc").glob("*.cpp")
    return subprocess.run([*compiler, *options, *units], check=False).returncode == 0


def main(folder: str, *wanted: str) -> int:
    """Check the releases that are named, or all, and return 1 if any fails."""
    releases = {"{}.{}".format(*release): release for release in _compiler.RELEASES}
    if unknown := set(wanted).difference(releases):
        sys.exit(f"torch {min(unknown)} is not one of {', '.join(releases)}")
    status = 0
    for name in wanted or releases:
        fits = compiles(releases[name], fetch_headers(name, Path(folder)))
        print(f"The shim {'compiles' if fits else 'DOES NOT compile'} for torch {name}", flush=True)
        status |= not fits
    return status


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
