"""Times Purine's training step beside PyTorch's and MXNet's, and prints ratios and memory.

For each network, a short trial finds each peer's best mode. Purine and those then take turns, and
the median of the rounds' ratios counts. The peers are installed on first use. Needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import provision
from catalog import IMPORTED, WORKLOADS, batch_of
from contestants import MODES, Peer, Purine, alternate, framework
from printing import print_table, ratio_cells

NETWORKS = [*WORKLOADS, *IMPORTED]
HEADINGS = [
    "Network, batch",
    "Peer's best mode",
    "Samples/s",
    "Peer's",
    "× the peer",
    "Rounds",
    "Of the FMA peak",
    "Peak MiB",
    "Peer's",
]


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--networks",
        nargs="+",
        choices=NETWORKS,
        default=NETWORKS,
        metavar="NAME",
        help=f"of {', '.join(NETWORKS)}",
    )
    add(
        "--modes",
        nargs="+",
        choices=MODES,
        default=MODES,
        metavar="MODE",
        help=f"of {', '.join(MODES)}",
    )
    add("--dtype", choices=["f32", "bf16"], default="f32", help="with bf16, PyTorch autocasts")
    add("--rounds", type=int, default=5, help="turns for each contestant (default: 5)")
    add("--seconds", type=float, default=3, help="the length of a round (default: 3)")
    add("--trial", type=float, default=1, help="seconds for each mode's trial (default: 1)")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: all cores")
    add("--peak", type=float, metavar="GFLOPS", help="the FMA peak (default: measure it)")
    add("--built", type=Path, metavar="FOLDER", help="has the programs (default: build them)")
    add("--prepare", action="store_true", help="install, build and compile, but time nothing")
    chosen = parser.parse_args()
    if chosen.rounds < 1 or chosen.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    has_bf16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    if chosen.dtype == "bf16" and not has_bf16:
        parser.error("this processor has no AVX512-BF16, so Purine would compute in f32")
    return chosen


def suits(mode: str, network: str, dtype: str) -> bool:
    """MXNet has only the twins of WORKLOADS, and only images have a layout."""
    if framework(mode) == "mxnet":
        return network in WORKLOADS and dtype == "f32"
    has_tokens = network in IMPORTED and IMPORTED[network].vocabulary > 0
    return not (has_tokens and mode.startswith("channels-last"))


def best_mode(network: str, modes: list[str], chosen: argparse.Namespace) -> Peer:
    """The fastest of one peer's modes. Each challenges the best so far, in alternating turns."""
    best = Peer(network, modes[0], chosen.threads, dtype=chosen.dtype)
    for mode in modes[1:]:
        pair = [best, Peer(network, mode, chosen.threads, dtype=chosen.dtype)]
        for peer in [*pair, *reversed(pair)]:
            peer.time(chosen.trial / 2)
        results = (f"{peer.mode} {peer.speed:,.2f} ({peer.peak_mib:,.0f} MiB)" for peer in pair)
        print(f"{network}: {' against '.join(results)}", file=sys.stderr)
        loser, best = sorted(pair, key=lambda peer: peer.speed)
        loser.dismiss()
        best.speeds.clear()
    return best


def flops_per_sample(programs: provision.Programs, network: str) -> float:
    """Of products, convolutions and attention, as the direct methods do them."""
    batch = batch_of(network)
    purine = str(Path(programs.purine_run).with_name("purine"))
    inspect = [purine, "inspect", programs.graph(network)]
    cost = subprocess.check_output([*inspect, "--train", "--json", f"--batch-size={batch}"])
    return float(json.loads(cost)["flops"]) / batch


def contest(
    network: str, modes: list[str], programs: provision.Programs, chosen: argparse.Namespace
) -> list[str]:
    """The table's row for one network and one peer."""
    peer = best_mode(network, modes, chosen)
    purine = Purine(programs, network, chosen.threads, chosen.dtype)
    ratios = alternate(purine, peer, chosen.rounds, chosen.seconds)
    peer.dismiss()
    share = purine.speed * flops_per_sample(programs, network) / (chosen.peak * 1e9)
    row = [
        f"{network}, {batch_of(network)}",
        peer.mode,
        f"{purine.speed:,.2f}",
        f"{peer.speed:,.2f}",
        *ratio_cells(ratios),
        f"{share:.0%}",
        f"{purine.peak_mib:,.0f}",
        f"{peer.peak_mib:,.0f}",
    ]
    print(" | ".join(row), file=sys.stderr)
    return row


def main() -> None:
    chosen = options()
    if chosen.built:
        programs = provision.built_in(chosen.built, chosen.networks)
    else:
        programs = provision.Build("release")
    if chosen.peak is None:
        chosen.peak = float(provision.cargo("bench", "-q", "-p", "purine-cpu", "--bench", "peak"))
    rows = []
    for network in chosen.networks:
        suitable = [mode for mode in chosen.modes if suits(mode, network, chosen.dtype)]
        for name in provision.PACKAGES:
            modes = [mode for mode in suitable if framework(mode) == name]
            if chosen.prepare:
                programs.graph(network)
                for mode in modes:
                    Peer(network, mode, chosen.threads, dtype=chosen.dtype).dismiss()
            elif modes:
                rows.append(contest(network, modes, programs, chosen))
    if rows:
        print_table(HEADINGS, rows)
        print(f"\n{chosen.threads} threads, with an f32 FMA peak of {chosen.peak:.0f} GFLOP/s.")


if __name__ == "__main__":
    main()
