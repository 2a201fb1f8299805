"""Trains a large transformer with Adam and `--shard`, and prints each rank's peak memory.

A peak is the resident size of a whole process, from its start through training and validation to
its checkpoint and its saved model. The status is 1 if a sharded rank is over the limit, or if the
run that has moved between jobs does not end with the loss of one process. Needs Linux.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from hosts import started
from printing import print_table
from soak import job

import purine
from purine import nn, optim

VOCABULARY = 64
LENGTH = 8
CLASSES = 4
HEAD_WIDTH = 64
RANKS = 4
# For each of those ranks. A resumed run keeps the batch of them all.
BATCH = 2
RATE = 1e-5
# The most that the loss may differ from one process's, as a fraction.
ROUNDING = 1e-3
MIB = 1 << 20


def save_transformer(path: Path, layers: int, width: int) -> None:
    """The file has only the rules that will make the weights."""
    blocks = [
        nn.TransformerEncoderLayer(
            width // HEAD_WIDTH, dim_feedforward=4 * width, dropout=0.1, norm_first=True
        )
        for _ in range(layers)
    ]
    net = nn.Sequential(
        nn.Embedding(VOCABULARY, width), *blocks, nn.LayerNorm(), nn.Flatten(), nn.Linear(CLASSES)
    )
    purine.Model(net, (LENGTH,), input_dtype="int64").save(path)


def save_data(path: Path) -> None:
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(72, LENGTH))
    labels = tokens[:, 0] % CLASSES
    np.savez(path, x=tokens[:64], y=labels[:64], x_test=tokens[64:], y_test=labels[64:])


def run(ranks: int, command: list[str]) -> list[float]:
    """The peak memory of each rank, in MiB."""
    peaks = []
    with started(job(ranks, command)) as processes:
        for process in processes:
            assert process.stdout
            log = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            if status != 0:
                raise SystemExit(f"failed: {' '.join(command)}\n{log}")
            peaks.append(usage.ru_maxrss / 1024)
    return peaks


def fit_in_python(folder: Path) -> None:
    """One rank of a script that goes on from the sharded run's model."""
    model = purine.Model.load(folder / "sharded" / "model.purine")
    model.configure(threads=1, parallel=purine.Parallel(shard=True))
    adam = optim.Adam(RATE)
    model.fit(folder / "data.npz", steps=2, batch_size=BATCH, optimizer=adam, out=folder / "python")


def final_loss(out: Path) -> float:
    return float(json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"])


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--programs", type=Path, help="the folder of purine-run")
    add("--layers", type=int, default=8, help="each has 48 MiB of weights at the default width")
    add("--width", type=int, default=1024, help=f"a multiple of {HEAD_WIDTH}")
    add("--limit", type=float, default=640, metavar="MIB", help="default: 640")
    add("--quick", action="store_true", help="only start, save and resume once")
    add("--python-rank-in", type=Path, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if not chosen.programs and not chosen.python_rank_in:
        parser.error("--programs is needed")
    return chosen


def compare(folder: Path, chosen: argparse.Namespace) -> None:
    save_transformer(folder / "net.purine", chosen.layers, chosen.width)
    save_data(folder / "data.npz")
    rows = []

    def measure(title: str, ranks: int, command: list[str]) -> float:
        peaks = run(ranks, command)
        rows.append([title, str(ranks), ", ".join(f"{peak:,.0f}" for peak in peaks)])
        return max(peaks)

    def training(out: str, flags: str) -> list[str]:
        files = [folder / "net.purine", "--data", folder / "data.npz", "--out", folder / out]
        recipe = f"--optimizer adam --lr {RATE} --threads 1 --resume {flags}"
        return [str(chosen.programs / "purine-run"), *map(str, files), *recipe.split()]

    sharded = f"--shard --batch-size {BATCH}"
    stages = [("Started", RANKS), ("Resumed", RANKS + 1), ("Resumed again", RANKS - 1)]
    stages = stages[:2] if chosen.quick else stages
    peaks = [
        measure(title, ranks, training("sharded", f"{sharded} --steps {2 * number}"))
        for number, (title, ranks) in enumerate(stages, 1)
    ]
    if not chosen.quick:
        script = [sys.executable, __file__, f"--python-rank-in={folder}"]
        peaks.append(measure("From the saved model, in Python", RANKS, script))
        replicas = training("replicas", f"--batch-size {BATCH} --steps 2")
        measure("Without `--shard`", RANKS, replicas)
    alone = training("alone", f"--batch-size {RANKS * BATCH} --steps {2 * len(stages)}")
    measure("One process", 1, alone)

    weights = (folder / "sharded" / "weights.safetensors").stat().st_size / MIB
    checkpoint = max(path.stat().st_size for path in folder.glob("sharded/checkpoints/*")) / MIB
    print(f"{weights:,.0f} MiB of weights, and a checkpoint of {checkpoint:,.0f} MiB\n")
    print_table(["Run", "Ranks", "Peak of each rank, MiB"], rows)
    found, expected = final_loss(folder / "sharded"), final_loss(folder / "alone")
    print(f"\nValidation loss: {found:.6f} with shards, and {expected:.6f} in one process")
    if max(peaks) > chosen.limit:
        raise SystemExit(f"A sharded rank is over the limit of {chosen.limit:,.0f} MiB")
    if abs(found - expected) > ROUNDING * expected:
        raise SystemExit("The losses differ by more than rounding")


def main() -> None:
    chosen = options()
    if chosen.python_rank_in:
        fit_in_python(chosen.python_rank_in)
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), chosen)


if __name__ == "__main__":
    main()
