"""Times lccl across emulated networks, beside Gloo and plain sockets. build/bench.sh runs this."""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from lccl._cli import CommandError, machine, options

ROWS = {
    "small": "all_reduce 256 KiB",
    "large": "all_reduce 25 MiB",
    "burst": "16 async of 1 MiB",
    "ddp": "DDP step, 48 MiB",
    "int8": "int8 all_reduce 25 MiB",
}
OTHERS = ("Gloo", "sockets")


@dataclass
class Network:
    """The rates are in Mbit/s. A flow has no limit of its own if that is 0."""

    mbits: float
    rtt_ms: float
    flow_mbits: float = 0

    def __str__(self) -> str:
        flow = f", {self.flow_mbits:g} Mbit/s for a flow" if self.flow_mbits else ""
        return f"{self.mbits:g} Mbit/s, {self.rtt_ms:g} ms round trip{flow}"


def networks(text: str) -> list[Network]:
    """Read a list such as 2000:1,2000:1:500."""
    try:
        return [Network(*map(float, item.split(":"))) for item in text.split(",")]
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 2000:30,2000:1:500") from error


def measure(args: argparse.Namespace, switch: str, network: Network) -> dict[str, dict[str, float]]:
    """Return each row's seconds for each contender, and print them as they come."""
    command = [switch, f"-hosts={args.hosts}", f"-ranks-per-host={args.ranks_per_host}"]
    command += [f"-mbits={network.mbits}", f"-flow-mbits={network.flow_mbits}"]
    command += [f"-rtt={network.rtt_ms:f}ms", sys.executable]
    command += [str(Path(__file__).with_name("hosts_rank.py")), str(args.rounds), *args.rows]
    print(f"\n{network}\n{'':24}{'lccl':>10}" + "".join(f"{name:>19}" for name in OTHERS))
    found: dict[str, dict[str, float]] = {}
    # The hosts have no name server, of which torch's store would warn.
    settings = {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=settings) as job:
        for line in job.stdout or ():
            if not line.startswith("{"):  # One of Gloo's own.
                continue
            row = args.rows[len(found)]
            seconds = found[row] = json.loads(line)
            ours = seconds["lccl"]
            cells = (
                f"{seconds[name] * 1e3:9.1f} ms {seconds[name] / ours:5.2f}x" for name in OTHERS
            )
            print(f"{ROWS[row]:24}{ours * 1e3:7.1f} ms" + "".join(cells), flush=True)
    if job.returncode != 0:
        raise CommandError(f"the job on the network of {network} has failed")
    return found


def main() -> None:
    """Run as: hosts.py SWITCH [OPTION]..."""
    parser = argparse.ArgumentParser(
        "build/bench.sh hosts",
        description="Time lccl across emulated networks, beside Gloo and plain sockets.",
    )
    add = parser.add_argument
    add(
        "--networks",
        type=networks,
        default="2000:1,2000:30,2000:1:500",
        metavar="LIST",
        help="each as MBITS:RTT_MS or MBITS:RTT_MS:FLOW_MBITS (default: %(default)s)",
    )
    options.add_names(parser, "--rows", list(ROWS), "all")
    add("--hosts", type=int, default=2, help="(default: %(default)s)")
    add("--ranks-per-host", type=int, default=1, help="(default: %(default)s)")
    add("--rounds", type=int, default=3, help="turns for each contender (default: %(default)s)")
    add("--json", type=options.path, metavar="FILE", help="save the results")
    switch, *arguments = sys.argv[1:]
    args = parser.parse_args(arguments)
    if args.hosts < 2 or args.rounds < 1:
        parser.error("there must be at least 2 hosts and 1 round")

    place = f"{machine.usable_cores()} cores ({machine.cpu_name()})"
    ranks = args.hosts * args.ranks_per_host
    try:
        if args.json:
            options.check_writable(args.json)
        print(f"{ranks} ranks on {args.hosts} emulated hosts, which share {place}")
        results = [asdict(n) | {"seconds": measure(args, switch, n)} for n in args.networks]
    except CommandError as error:
        sys.exit(f"{parser.prog}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    print("\nEach ratio is that time over lccl's. In the int8 row, only lccl compresses.")
    if args.json:
        saved = {"format": 1, "machine": place, "hosts": args.hosts, "ranks": ranks}
        args.json.write_text(json.dumps(saved | {"networks": results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
