"""Purine and the peers as the benchmark sees them: things that train for a while and report."""

import json
import os
import statistics
import subprocess
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import provision
from catalog import batch_of
from stopwatch import WARM_UP_STEPS, memory_mib

TORCH_MODES = ["eager", "channels-last", "compiled"]
MODES = [mode + suffix for mode in [*TORCH_MODES, "mxnet"] for suffix in ("", "+malloc")]

# With these, glibc keeps freed memory, which spares a peer the page faults of every step.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


@dataclass
class Contestant(ABC):
    mode: str
    speeds: list[float] = field(default_factory=list)
    peak_mib: float = 0
    idle_mib: float = 0

    @property
    def speed(self) -> float:
        """Samples a second: the median of the rounds."""
        return statistics.median(self.speeds)

    @abstractmethod
    def time(self, seconds: float) -> None:
        """Adds a round of about this length."""


class Purine(Contestant):
    """A fresh purine-run for each round. All its memory counts as growth."""

    def __init__(
        self, build: provision.Programs, network: str, threads: int, dtype: str = "f32"
    ) -> None:
        super().__init__("purine")
        self.command = [*build.command(network), "--benchmark", "--json", f"--threads={threads}"]
        if dtype != "f32":
            self.command.append(f"--dtype={dtype}")
        self.batch = batch_of(network)
        self.estimate = self.train(2)

    def train(self, steps: int) -> float:
        command = [*self.command, f"--steps={steps}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            # The peak that wait4 reports is never below this interpreter's own.
            while process.poll() is None:
                self.peak_mib = max(self.peak_mib, memory_mib("VmHWM", process.pid))
                time.sleep(0.05)
            summary, log = process.communicate()
        if process.returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{log.decode()}")
        return float(json.loads(summary)["samples_per_second"])

    def time(self, seconds: float) -> None:
        self.estimate = self.train(
            WARM_UP_STEPS + max(2, round(seconds * self.estimate / self.batch))
        )
        self.speeds.append(self.estimate)


class Peer(Contestant):
    """One process, which has warmed up and sleeps between its rounds."""

    def __init__(
        self, network: str, mode: str, threads: int, program: str = "", dtype: str = "f32"
    ) -> None:
        super().__init__(mode)
        plain_mode = mode.removesuffix("+malloc")
        arguments = [network, plain_mode] if framework(mode) == "torch" else [network]
        if dtype != "f32":
            arguments.append(dtype)
        settings = {
            "OMP_NUM_THREADS": str(threads),
            "TORCHINDUCTOR_CACHE_DIR": str(provision.CACHE / "inductor"),
            # A pool of compilers would still be starting while the first round is timed.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        script = provision.HERE / (program or f"{framework(mode)}_step.py")
        self.process = subprocess.Popen(
            [provision.python(framework(mode)), script, *arguments],
            env={**os.environ, **settings, **(KEEP_MEMORY if mode != plain_mode else {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.idle_mib = self.answer()["idle"]

    def answer(self) -> dict[str, float]:
        for line in self.process.stdout or []:
            if line.startswith("{"):
                return dict(json.loads(line))
        raise SystemExit(f"the peer {self.mode} ended with status {self.process.wait()}")

    def time(self, seconds: float) -> None:
        print(seconds, file=self.process.stdin, flush=True)
        answer = self.answer()
        self.speeds.append(answer["speed"])
        self.peak_mib = answer["peak"]

    def dismiss(self) -> None:
        self.process.kill()
        self.process.communicate()


def alternate(ours: Contestant, theirs: Contestant, rounds: int, seconds: float) -> list[float]:
    """The ratio of our speed to theirs in each round. The two take turns at going first."""
    for number in range(rounds):
        for contestant in (theirs, ours) if number % 2 else (ours, theirs):
            contestant.time(seconds)
    return [our / their for our, their in zip(ours.speeds, theirs.speeds, strict=True)]


def framework(mode: str) -> str:
    return "mxnet" if mode.startswith("mxnet") else "torch"
