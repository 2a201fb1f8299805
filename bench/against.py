"""Times each network's training step against another build of Purine, such as the last release.

The two take turns, and the median of the rounds' ratios counts. Above 1, this build is the faster.
With the defaults, all networks take about three minutes on two cores. Needs Linux.
"""

import argparse
import os
import sys
from pathlib import Path

from catalog import WORKLOADS
from contestants import Purine, alternate
from printing import print_table, ratio_cells
from provision import GRAPH_WRITER, Build, Programs, built_in

HEADINGS = [
    "Network",
    "Samples/s",
    "Baseline's",
    "× baseline",
    "Rounds",
    "Peak MiB",
    "Baseline's",
]


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("baseline", type=Path, help=f"the folder with the other purine-run and {GRAPH_WRITER}")
    add(
        "--built",
        type=Path,
        metavar="FOLDER",
        help="the same folder of this build (default: make a release build)",
    )
    add(
        "--networks",
        nargs="+",
        choices=WORKLOADS,
        default=list(WORKLOADS),
        metavar="NAME",
        help=f"of {', '.join(WORKLOADS)}",
    )
    add("--rounds", type=int, default=5, help="turns for each build (default: 5)")
    add("--seconds", type=float, default=1.5, help="the length of a round (default: 1.5)")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: all cores")
    chosen = parser.parse_args()
    if chosen.rounds < 1 or chosen.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    return chosen


def contest(
    network: str, ours: Programs, theirs: Programs, chosen: argparse.Namespace
) -> list[str]:
    current = Purine(ours, network, chosen.threads)
    baseline = Purine(theirs, network, chosen.threads)
    ratios = ratio_cells(alternate(current, baseline, chosen.rounds, chosen.seconds))
    print(f"{network}: {ratios[0]}", file=sys.stderr)
    return [
        f"{network}, {WORKLOADS[network].batch}",
        f"{current.speed:,.1f}",
        f"{baseline.speed:,.1f}",
        *ratios,
        f"{current.peak_mib:,.1f}",
        f"{baseline.peak_mib:,.1f}",
    ]


def main() -> None:
    chosen = options()
    theirs = built_in(chosen.baseline, chosen.networks)
    ours = built_in(chosen.built, chosen.networks) if chosen.built else Build("release")
    print_table(HEADINGS, [contest(network, ours, theirs, chosen) for network in chosen.networks])
    print(f"\n{chosen.threads} threads, against {theirs.purine_run}.")


if __name__ == "__main__":
    main()
