"""Say from the flight recorder's dumps where the ranks parted, or which one is slow."""

import argparse
import sys

from lccl import _trace
from lccl._cli import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "directory", metavar="DIR", help="the job's LCCL_TRACE_DIR, or where dump_trace() wrote"
    )
    parser.add_argument(
        "--perfetto", metavar="FILE", help="also write a timeline, to open in Perfetto"
    )


def run(args: argparse.Namespace) -> int:
    """Return 0 if the dumps could be read, whatever they show."""
    try:
        explanation = _trace.explain(args.directory)
        if args.perfetto is not None:
            _trace.export(args.directory, args.perfetto)
    except (ValueError, OSError, RuntimeError) as error:
        raise CommandError(str(error).removeprefix("lccl: ")) from error
    sys.stdout.write(explanation)
    return 0
