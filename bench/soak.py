"""Kills and resumes a job of three ranks again and again, and watches a long run's memory.

It does both with whole replicas and with `--shard`. It reads /proc, so it needs Linux.
"""

import argparse
import random
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from hosts import started

RECIPE = "lenet --batch-size 8 --threads 1 --optimizer adam --mirror --crop-padding 2 --resume"
LONG_RUN = 100_000
# The most that a rank may grow, in KiB, between a fifth of the long run and its end.
GROWTH = 2048


def job(ranks: int, command: list[str]) -> list[list[str]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        venue = f"MASTER_ADDR=localhost MASTER_PORT={free.getsockname()[1]} PURINE_TOKEN=soak"
    variables = [f"WORLD_SIZE={ranks}", *venue.split()]
    return [["env", f"RANK={rank}", *variables, *command] for rank in range(ranks)]


def finish(commands: list[list[str]]) -> None:
    with started(commands) as ranks:
        logs = [rank.communicate()[0] for rank in ranks]
        assert not any(rank.returncode for rank in ranks), logs


def wait_for(rank: "subprocess.Popen[str]", text: str) -> None:
    said = []
    for line in rank.stdout or ():
        if text in line:
            return
        said.append(line)
    raise RuntimeError(f"the job ended before `{text}`:\n{''.join(said[-20:])}")


def kills(purine_run: str, folder: Path, count: int, flags: list[str]) -> None:
    """A third of the kills are aimed at rank 0 while it writes a checkpoint."""
    command, out = [purine_run, *RECIPE.split(), "--epochs=1000", *flags], folder / "killed"
    saves, chance, cut = out / "checkpoints", random.Random(0), 0
    for kill in range(count):
        with started(job(3, [*command, "--checkpoint-every=3", f"--out={out}"])) as ranks:
            if kill % 3 == 0:
                wait_for(ranks[0], "Saved step")
                while ranks[0].poll() is None and not any(saves.glob("*.partial")):
                    pass
            else:
                wait_for(ranks[0], "Training" if kill % 3 == 1 else "Saved step")
                time.sleep(chance.uniform(0, 0.5))
            assert all(rank.poll() is None for rank in ranks), "a rank ended by itself"
            ranks[chance.randrange(3) if kill % 3 else 0].kill()
            assert all(rank.wait(10) for rank in ranks), "a rank took the kill for success"
        cut += any(saves.glob("*.partial"))
    steps = max(int(path.stem.removeprefix("step-")) for path in saves.glob("*.purine")) + 10
    for name in ("killed", "unbroken"):
        finish(job(3, [*command, f"--steps={steps}", f"--out={folder / name}"]))
    for file in ("weights.safetensors", f"checkpoints/step-{steps:08}.purine"):
        assert (out / file).read_bytes() == (folder / "unbroken" / file).read_bytes(), file
    assert cut, "no kill fell within a checkpoint"
    done = " ".join([f"{count} kills", *flags])
    print(f"{done}, {cut} within a checkpoint: the same bits after {steps} steps")


def resident(rank: "subprocess.Popen[str]") -> int:
    return int(Path(f"/proc/{rank.pid}/status").read_text().split("VmRSS:")[1].split()[0])


def memory(purine_run: str, folder: Path, size: int, flags: list[str]) -> None:
    command = [purine_run, "mlp", "--batch-size=8", "--threads=1", f"--steps={2 * LONG_RUN}"]
    command += [f"--checkpoint-every={LONG_RUN // 100}", f"--out={folder}/long-{size}", *flags]
    with started(job(size, command)) as ranks:
        sizes = []
        for step in (LONG_RUN // 5, LONG_RUN):
            wait_for(ranks[0], f"Saved step {step} ")
            sizes.append([resident(rank) for rank in ranks])
    for rank, (early, late) in enumerate(zip(*sizes, strict=True)):
        who = " ".join([f"rank {rank} of {size}", *flags])
        print(f"{who}: {early} KiB at step {LONG_RUN // 5}, {late} at {LONG_RUN}")
        assert late - early < GROWTH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("purine_run")
    parser.add_argument("--kills", type=int, default=50, help="of each job (default: 50)")
    parser.add_argument("--no-long-runs", action="store_true", help="do not watch memory")
    options = parser.parse_args()
    if options.kills < 1:
        parser.error("--kills must be at least 1")
    for flags in [], ["--shard"]:
        with tempfile.TemporaryDirectory() as scratch:
            kills(options.purine_run, Path(scratch), options.kills, flags)
    if options.no_long_runs:
        return
    for size, flags in (1, []), (3, []), (3, ["--shard"]):
        with tempfile.TemporaryDirectory() as scratch:
            memory(options.purine_run, Path(scratch), size, flags)


if __name__ == "__main__":
    main()
