"""Measures training across ranks, on NIN and on a GPT imported from PyTorch, with one core a rank.

  replicas  on two hosts: how much of a transfer that takes half a step is hidden, and how two
            ranks on an unlimited link scale against two independent runs
  shards    on two hosts: the GPT with --shard against PyTorch's FSDP, on the same limited link
  forecast  the simulation's scaling up to 1,024 ranks
  bytes     what the busiest of five ranks sends, against the least possible
  planning  one rank's time and memory for planning, as the job grows

The first two need root and iproute2. They also check the simulation against what they measure, and
fail if it is more than 15% off. MPI needs MPICH's launcher in PURINE_TEST_MPIEXEC.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import forecast
import job_networks
from hosts import started
from job_networks import Network
from overlap import REPLICA_HEADINGS, SHARD_HEADINGS, Effort, Replicas, Sample, Shards
from printing import print_table

PARTS = ("replicas", "shards", "forecast", "bytes", "planning")
JOBS = ("tcp", "mpi", "ddp", "ddp-tuned")
FSDP = ("fsdp", "fsdp-kept", "fsdp-whole", "fsdp-kept+compiled", "fsdp-whole+compiled")


def summary(commands: list[list[str]]) -> Any:
    """Runs the ranks of a job, and gives what `--json` prints."""
    with started(commands) as processes:
        logs = [process.communicate()[0] for process in processes]
        if any(process.returncode for process in processes):
            raise RuntimeError("".join(logs))
    return next(json.loads(line) for line in logs[0].splitlines() if line.startswith("{"))


def bytes_sent(network: Network, transport: str) -> None:
    ranks = 5
    command = network.training("--json", steps=6)
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = f"WORLD_SIZE={ranks} MASTER_ADDR=localhost MASTER_PORT={free.getsockname()[1]}"
    job += " PURINE_TOKEN=benchmark"
    commands = [["env", f"RANK={rank}", *job.split(), *command] for rank in range(ranks)]
    if transport == "mpi":
        launcher = [os.environ["PURINE_TEST_MPIEXEC"], "-n", str(ranks)]
        commands = [["env", "UCX_NET_DEVICES=lo", *launcher, *command]]
    busiest = max(rank["bytes_sent"] for rank in summary(commands)["step_times"])
    excess = busiest / (2 * (ranks - 1) / ranks * network.weight_bytes()) - 1
    print(f"{transport:9} the busiest rank sends {busiest:.0f} bytes a step, {excess:+.2%}")


def planning(purine: str) -> None:
    for network in ("nin", "resnet18"):
        for ranks in (2, 8, 32, 128, 512):
            command = [purine, "inspect", network, "--train", f"--ranks={ranks}", "--batch-size=16"]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            planned = list(process.stdout or ())[-1].partition(": ")[2].strip()
            usage = os.wait4(process.pid, 0)[2]
            print(
                f"{network:9} {ranks:3} ranks: planned in "
                f"{1e3 * (usage.ru_utime + usage.ru_stime):.0f} ms and "
                f"{usage.ru_maxrss / 1024:.0f} MiB; the step needs {planned}"
            )


def on_two_hosts(options: argparse.Namespace, gpt_file: Path) -> bool:
    """Returns whether the simulation agrees with what was measured."""
    samples: dict[Network, list[Sample]] = {}
    if "replicas" in options.parts:
        rows = []
        for name in options.networks:
            network = job_networks.find(name, options.binaries, gpt_file)
            replicas = Replicas(network, options.jobs, Effort(options.seconds, options.steps))
            rows += [replicas.row(job) for job in options.jobs]
            samples[network] = list(replicas.samples())
        print("\nReplicas, as medians (and quartiles) of the rounds")
        print_table(REPLICA_HEADINGS, rows)
    if "shards" in options.parts:
        network = job_networks.gpt(options.binaries, gpt_file)
        shards = Shards(network, options.fsdp, Effort(options.shard_seconds, options.steps))
        print(f"\nThe sharded GPT on a link of {shards.rate / 1e6:.0f} Mbit/s")
        print_table(SHARD_HEADINGS, list(shards.rows()))
        samples.setdefault(network, []).append(shards.sample())
    return not any(samples.values()) or forecast.check(samples)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--parts", nargs="*", choices=PARTS, default=PARTS)
    add("--networks", nargs="+", choices=("nin", "gpt"), default=("nin", "gpt"))
    add("--jobs", nargs="+", choices=JOBS, default=JOBS, help="of replicas")
    add("--fsdp", nargs="*", choices=FSDP, default=FSDP, help="the ways of torch_ranks.py")
    add("--seconds", type=float, default=300, help="of rounds of replicas, for each network")
    add("--shard-seconds", type=float, default=120, help="of rounds of shards")
    add("--steps", type=int, default=3, help="timed in each turn")
    add("--gpt", type=Path, help="keeps the imported GPT in this file, or finds it there")
    add("--binaries", type=Path, required=True, help="a folder with purine-run and purine")
    options = parser.parse_args()
    options.binaries = options.binaries.resolve()
    if "mpi" in options.jobs and "PURINE_TEST_MPIEXEC" not in os.environ:
        parser.error("set PURINE_TEST_MPIEXEC to MPICH's launcher, or leave mpi out of --jobs")
    return options


def main() -> None:
    options = parse()
    nin = job_networks.nin(options.binaries)
    with tempfile.TemporaryDirectory() as folder:
        agrees = on_two_hosts(options, options.gpt or Path(folder, "gpt.purine"))
    if "forecast" in options.parts:
        forecast.print_scaling(nin.purine)
    if "bytes" in options.parts:
        for transport in sorted({"tcp", "mpi"}.intersection(options.jobs)):
            bytes_sent(nin, transport)
    if "planning" in options.parts:
        planning(nin.purine)
    if not agrees:
        sys.exit(f"the simulation is more than {forecast.TOLERANCE:.0%} off")


if __name__ == "__main__":
    main()
