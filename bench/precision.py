"""Trains LeNet and a small language model in f32 and in bf16, from the same seeds.

The status is 1 unless bf16's mean result lies within the range of f32's results, or is better.
"""

import argparse
import json
import subprocess
import warnings
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from tempfile import TemporaryDirectory

import causal_transformer
import numpy as np
from printing import print_table

from purine import optim

LENGTH = 64
EPOCHS = 3


def lenet_error(dtype: str, seed: int, chosen: argparse.Namespace) -> float:
    """The percentage of Fashion-MNIST's test images that get the wrong class."""
    with TemporaryDirectory() as folder:
        command = [chosen.programs / "purine-run", "lenet", "--data", chosen.data, "--out", folder]
        command += [f"--epochs={EPOCHS}", "--lr=0.02", f"--seed={seed}", f"--dtype={dtype}"]
        command += [f"--threads={chosen.threads}", "--json"]
        run = subprocess.run(command, capture_output=True, text=True, check=True)
    if "computes in f32" in run.stderr:
        raise SystemExit("This processor has no bf16. Set PURINE_EMULATE_BF16=1")
    return 100 * (1 - float(json.loads(run.stdout)["val_accuracy"]))


def language_loss(dtype: str, seed: int, chosen: argparse.Namespace) -> float:
    """The loss for each character of Python's reference manual, on a tenth that is held out."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    characters = np.frombuffer(text, np.uint8)[: chosen.characters].astype(np.int64) - ord(" ")
    rows = characters[: len(characters) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    held_out = np.arange(len(rows)) % 10 == 0
    model = causal_transformer.build(LENGTH, LENGTH, chosen.threads, seed)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.configure(dtype=dtype)
    train, test = rows[~held_out], rows[held_out]
    model.fit(
        train[:, :-1],
        train[:, 1:],
        epochs=EPOCHS,
        batch_size=16,
        optimizer=optim.AdamW(0.002),
        seed=seed,
        verbose=False,
    )
    return float(model.evaluate(test[:, :-1], test[:, 1:])["loss"])


TASKS: dict[str, Callable[[str, int, argparse.Namespace], float]] = {
    "lenet": lenet_error,
    "language": language_loss,
}


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--programs", type=Path, required=True, help="the folder of purine-run")
    add("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--seeds", type=int, default=3)
    add("--characters", type=int, default=130_000, help="how much of the text is used")
    add("--threads", type=int, default=2)
    chosen = parser.parse_args()
    if chosen.seeds < 2:
        parser.error("a range needs at least two seeds")
    return chosen


def main() -> None:
    chosen = options()
    rows = []
    is_worse = False
    for task in chosen.tasks:
        results = {
            dtype: [TASKS[task](dtype, seed, chosen) for seed in range(chosen.seeds)]
            for dtype in ["bf16", "f32"]
        }
        for dtype, values in results.items():
            each = ", ".join(f"{value:.4f}" for value in values)
            rows.append([task, dtype, each, f"{fmean(values):.4f}"])
        is_worse |= not fmean(results["bf16"]) <= max(results["f32"])
    print_table(["Task", "Type", "Result of each seed", "Mean"], rows)
    raise SystemExit(is_worse)


if __name__ == "__main__":
    main()
