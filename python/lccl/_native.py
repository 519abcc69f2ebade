"""Calls liblccl.so without the shim, so with no need of a compiler. A call starts Go's runtime.

Nothing here takes a lock, so it all works in a signal handler.
"""

import ctypes
import resource
from pathlib import Path

LIBRARY = Path(__file__).absolute().parent / "lib" / "liblccl.so"

_OK = 0
_EXCEPTIONS = {2: ValueError, 11: OSError}  # LCCL_ERROR_INVALID and LCCL_ERROR_SYSTEM.


def require(part: Path) -> None:
    """Raise unless this file of the package is there."""
    if not part.is_file():
        raise RuntimeError(
            f"lccl: {part} is missing. Install lccl again, or run `make dev` in its checkout."
        )


def load() -> ctypes.CDLL:
    """Return this package's liblccl.so. Loading it starts nothing."""
    require(LIBRARY)
    try:
        return ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        raise RuntimeError(f"lccl: cannot load its core: {error}.{memory_limits()}") from error


def memory_limits() -> str:
    """Return sentences on the limits that are set, to follow an error that they may have caused."""
    names = {
        resource.RLIMIT_AS: "ulimit -v (RLIMIT_AS)",
        resource.RLIMIT_DATA: "ulimit -d (RLIMIT_DATA)",
    }
    limits = {name: resource.getrlimit(which)[0] for which, name in names.items()}
    return "".join(
        f" {name} is {limit >> 10}, which may be too low."
        for name, limit in limits.items()
        if limit != resource.RLIM_INFINITY
    )


def call(function: str, *arguments: object) -> None:
    """Call a function of lccl.h. Its failure is a ValueError, an OSError or a RuntimeError."""
    library = load()
    status = library[function](*arguments)
    if status != _OK:
        library.lccl_last_error.restype = ctypes.c_char_p
        message = library.lccl_last_error().decode(errors="replace")
        raise _EXCEPTIONS.get(status, RuntimeError)(message)


def text(function: str, *arguments: object) -> str:
    """Call a function whose last parameter, which is left out here, receives malloc'd text."""
    result = ctypes.c_char_p()
    call(function, *arguments, ctypes.byref(result))
    try:
        return (result.value or b"").decode(errors="replace")
    finally:
        ctypes.CDLL(None).free(result)
