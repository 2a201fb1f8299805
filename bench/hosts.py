"""Two test hosts, each with one core: network namespaces joined by a link whose rate can change.

Needs root and iproute2.
"""

import itertools
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ADDRESSES = ("10.204.0.1", "10.204.0.2")
# Ethernet's, IP's and TCP's headers count against a link's rate.
BITS_PER_BYTE = 8 * 1514 / 1448
PAIR_NUMBERS = itertools.count()


def run(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


class Hosts:
    def __init__(self, names: Sequence[str], folder: Path) -> None:
        self.names, self.folder, self.limited, self.port = names, folder, False, 29500
        self.cores = (sorted(os.sched_getaffinity(0)) * 2)[:2]

    def on(self, host: int) -> list[str]:
        """What to put before a command."""
        return ["ip", "netns", "exec", self.names[host], "taskset", "-c", str(self.cores[host])]

    def limit(self, bits_per_second: float | None) -> None:
        """Sets the rate of each direction, or lifts the limit."""
        for name in self.names:
            tc = ["tc", "-n", name, "qdisc"]
            if bits_per_second is not None:
                bucket = ["rate", f"{bits_per_second:.0f}bit", "burst", "32kb", "latency", "20ms"]
                run(*tc, "replace", "dev", "wire", "root", "tbf", *bucket)
            elif self.limited:
                run(*tc, "del", "dev", "wire", "root")
        self.limited = bits_per_second is not None

    def processes(self, host: int) -> list[int]:
        return [int(pid) for pid in run("ip", "netns", "pids", self.names[host]).split()]

    def signal(self, number: signal.Signals) -> None:
        """Reaches all that was started on these hosts, even through MPI's launcher."""
        for pid in self.processes(0) + self.processes(1):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def keep_packets_below_the_burst(self) -> None:
        """The limiter otherwise cuts large writes into small packets, on the sender's one core."""
        for name in self.names:
            run("ip", "-n", name, "link", "set", "wire", "gso_max_size", "28000")

    def ranks(self, command: Sequence[str]) -> list[list[str]]:
        """The command on each host, with torchrun's variables."""
        self.port += 1
        shared = f"WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 MASTER_ADDR={ADDRESSES[0]}"
        shared += f" MASTER_PORT={self.port} GLOO_SOCKET_IFNAME=wire PURINE_TOKEN=benchmark"
        return [[*self.on(r), "env", f"RANK={r}", *shared.split(), *command] for r in (0, 1)]

    def under_mpich(self, mpiexec: str, command: Sequence[str]) -> list[list[str]]:
        """One launcher that starts the command on both hosts, with all traffic on the link."""
        cases = [f'{a}) exec {" ".join(self.on(h))} sh -c "$*";;' for h, a in enumerate(ADDRESSES)]
        shell = self.folder / "rsh"
        shell.write_text(f"#!/bin/sh\nhost=$1; shift\ncase $host in {' '.join(cases)} esac\n")
        shell.chmod(0o755)
        ucx = ["UCX_TLS=tcp,self", "UCX_NET_DEVICES=wire", "UCX_RNDV_THRESH=inf"]
        launcher = ["-launcher", "rsh", "-launcher-exec", str(shell), "-iface", "wire"]
        hosts = ["-n", "2", "-hosts", ",".join(ADDRESSES)]
        return [[*self.on(0), "env", *ucx, mpiexec, *launcher, *hosts, *command]]


@contextmanager
def two_hosts() -> Iterator[Hosts]:
    pair = next(PAIR_NUMBERS)
    names = [f"purine-benchmark-{os.getpid()}-{pair}-{host}" for host in (0, 1)]
    with ExitStack() as cleanup:
        for name in names:
            run("ip", "netns", "add", name)
            cleanup.callback(run, "ip", "netns", "del", name)
        peer = ["peer", "name", "wire", "netns", names[1]]
        run("ip", "-n", names[0], "link", "add", "wire", "type", "veth", *peer)
        for name, address in zip(names, ADDRESSES, strict=True):
            run("ip", "-n", name, "addr", "add", f"{address}/24", "dev", "wire")
            for interface in ("lo", "wire"):
                run("ip", "-n", name, "link", "set", interface, "up")
        while not all("state UP" in run("ip", "-n", n, "link", "show", "wire") for n in names):
            time.sleep(0.05)
        yield Hosts(names, Path(cleanup.enter_context(tempfile.TemporaryDirectory())))


@contextmanager
def started(commands: Sequence[Sequence[str]]) -> Iterator[list["subprocess.Popen[str]"]]:
    """Running commands, with their errors among their output. None outlives the block."""
    processes = [
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for command in commands
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
