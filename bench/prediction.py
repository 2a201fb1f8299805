"""Times prediction from one ONNX file in Purine and in ONNX Runtime, both called from Python.

The two take turns, and the median of the rounds' ratios counts. Above 1, Purine is the faster. The
status is 1 if it is the slower anywhere.
"""

import argparse
import os
import statistics

import provision
from catalog import PREDICTORS
from contestants import Peer, alternate
from printing import print_table, ratio_cells

HEADINGS = ["Network, batch", "Purine, ms", "ONNX Runtime, ms", "× ONNX Runtime", "Rounds"]


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--networks", nargs="+", choices=PREDICTORS, default=list(PREDICTORS))
    add("--batches", nargs="+", type=int, default=[1, 32], metavar="SIZE")
    add("--rounds", type=int, default=5, help="turns for each contestant (default: 5)")
    add("--seconds", type=float, default=1, help="the length of a round (default: 1)")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: all cores")
    chosen = parser.parse_args()
    if min(chosen.rounds, chosen.threads, *chosen.batches) < 1:
        parser.error("--rounds, --threads and --batches must be at least 1")
    return chosen


def main() -> None:
    chosen = options()
    rows = []
    medians = []
    for network in chosen.networks:
        path = provision.saved_module(network, "onnx")
        for batch in chosen.batches:
            ours, theirs = (
                Peer(f"{network},{batch},{path}", runtime, chosen.threads, "prediction_step.py")
                for runtime in ["purine", "onnxruntime"]
            )
            ratios = alternate(ours, theirs, chosen.rounds, chosen.seconds)
            ours.dismiss()
            theirs.dismiss()
            times = [f"{1000 * batch / each.speed:,.1f}" for each in (ours, theirs)]
            rows.append([f"{network}, {batch}", *times, *ratio_cells(ratios)])
            medians.append(statistics.median(ratios))
    print_table(HEADINGS, rows)
    raise SystemExit(min(medians) < 1)


if __name__ == "__main__":
    main()
