"""Trains a transformer with and without `--recompute`, and compares their memory and time.

Activation memory is what a plan needs for the batch beyond what it needs for the weights: the
difference between its bytes at twice the batch and at the batch. The runs take turns. The status
is 1 if recomputing keeps more than a third of that memory, or takes over 35% more time.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from causal_transformer import next_token_loss
from printing import print_table, ratio_cells

import purine
from purine import nn

VOCABULARY = 256
HEAD_WIDTH = 64
# Three of them warm up.
STEPS = 6
MOST_MEMORY = 1 / 3
MOST_TIME = 1.35
MIB = 1 << 20
MODES: dict[str, list[str]] = {"Plain": [], "`--recompute`": ["--recompute"]}


def save_transformer(path: Path, chosen: argparse.Namespace) -> None:
    blocks = [
        nn.TransformerEncoderLayer(
            chosen.width // HEAD_WIDTH,
            dim_feedforward=4 * chosen.width,
            dropout=chosen.dropout,
            activation="gelu",
            norm_first=True,
            is_causal=True,
        )
        for _ in range(chosen.layers)
    ]
    net = nn.Sequential(
        tokens=nn.Embedding(VOCABULARY, chosen.width, std=0.02),
        positions=nn.PositionEmbedding(max_length=chosen.length),
        blocks=nn.Sequential(*blocks),
        norm=nn.LayerNorm(),
        head=nn.Linear(VOCABULARY),
    )
    shape = (chosen.length,)
    model = purine.Model(
        net, shape, next_token_loss, input_dtype="int64", target_shape=shape, target_dtype="int64"
    )
    model.save(path)


def run(*command: object) -> tuple[Any, float]:
    """What a command prints as JSON, and its peak memory in MiB."""
    words = [*map(str, command), "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"failed: {' '.join(words)}")
    return json.loads(output), usage.ru_maxrss / 1024


def activation_mib(graph: Path, flags: list[str], chosen: argparse.Namespace) -> float:
    def planned(batch: int) -> float:
        inspect = [chosen.programs / "purine", "inspect", graph, "--train"]
        cost, _ = run(*inspect, "--batch-size", batch, *flags)
        return float(cost["memory"]) / MIB

    return planned(2 * chosen.batch_size) - planned(chosen.batch_size)


def train(graph: Path, flags: list[str], chosen: argparse.Namespace) -> tuple[float, float]:
    """The seconds of a step, and the peak memory in MiB."""
    command = [chosen.programs / "purine-run", graph, "--benchmark", "--optimizer", "adamw"]
    summary, peak = run(*command, "--steps", STEPS, "--batch-size", chosen.batch_size, *flags)
    return chosen.batch_size / summary["samples_per_second"], peak


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--programs", type=Path, required=True, help="the folder of purine and purine-run")
    add("--layers", type=int, default=12)
    add("--width", type=int, default=256, help=f"a multiple of {HEAD_WIDTH}")
    add("--length", type=int, default=256)
    add("--dropout", type=float, default=0.1)
    add("--batch-size", type=int, default=8)
    add("--rounds", type=int, default=7)
    chosen = parser.parse_args()
    if chosen.rounds < 1:
        parser.error("--rounds must be at least 1")
    return chosen


def main() -> None:
    chosen = options()
    with tempfile.TemporaryDirectory() as folder:
        graph = Path(folder, "transformer.purine")
        save_transformer(graph, chosen)
        activations = [activation_mib(graph, flags, chosen) for flags in MODES.values()]
        rounds = [
            [train(graph, flags, chosen) for flags in MODES.values()] for _ in range(chosen.rounds)
        ]

    rows = []
    for index, mode in enumerate(MODES):
        seconds, peaks = zip(*(results[index] for results in rounds), strict=True)
        step = 1000 * statistics.median(seconds)
        rows.append([mode, f"{activations[index]:.0f}", f"{max(peaks):.0f}", f"{step:.0f}"])
    print_table(["", "Activations, MiB", "Peak of the process, MiB", "Step, ms"], rows)

    memory = activations[1] / activations[0]
    times = [thrifty / plain for (plain, _), (thrifty, _) in rounds]
    median, spread = ratio_cells(times)
    print(f"\nActivation memory: {memory:.3f} times. Time: {median} times ({spread})")
    raise SystemExit(memory > MOST_MEMORY or statistics.median(times) > MOST_TIME)


if __name__ == "__main__":
    main()
