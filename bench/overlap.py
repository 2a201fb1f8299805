"""Measures on two hosts how much of a transfer is hidden, how jobs scale, and how FSDP compares."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from statistics import fmean, harmonic_mean, median, quantiles

import plain_transfer
from hosts import BITS_PER_BYTE
from job_networks import Network
from turns import Run, warmed_up

# The time that the weights take on the link, as a part of a step's time on an unlimited one.
HALF = 0.5
HEAVY = 1.5
# Only the simulation needs the heavy load, and its steps vary little.
HEAVY_ROUNDS = 3


@dataclass(frozen=True)
class Effort:
    # Of alternating rounds, for one table.
    seconds: float
    # That are timed in a turn.
    steps: int

    def rounds(self) -> Iterator[int]:
        """Two at least."""
        deadline = time.monotonic() + self.seconds
        number = 0
        while number < 2 or time.monotonic() < deadline:
            yield number
            number += 1


@dataclass(frozen=True)
class Sample:
    """A job's step on a link, for the simulation to be checked against."""

    label: str
    options: tuple[str, ...]
    bits_per_second: float | None
    seconds: float
    # The step of the same ranks without a job, in lockstep.
    seconds_alone: float


def spread(values: Sequence[float], unit: str = ".1%") -> str:
    low, middle, high = quantiles(values, method="inclusive")
    return f"{middle:{unit}} ({low:{unit}} to {high:{unit}})"


def milliseconds(values: Sequence[float]) -> str:
    return f"{1e3 * median(values):.0f} ms"


def in_turn(number: int, names: Sequence[str]) -> Sequence[str]:
    """Every other round goes backwards, so that a drift favours nobody."""
    return names[::-1] if number % 2 else names


def in_lockstep(runs: Sequence[Sequence[float]]) -> float:
    """The step of independent runs, had each step waited for the slowest of them."""
    return fmean(map(max, zip(*runs, strict=True)))


class Replicas:
    """Rounds in which each job takes a turn on an unlimited and on a limited link, beside the same
    ranks working alone. The turns that are compared are neighbours."""

    def __init__(self, network: Network, jobs: Sequence[str], effort: Effort) -> None:
        self.network = network
        self.jobs = jobs
        self.effort = effort
        self.weight_bytes = network.weight_bytes()
        # By the turn's name, for each round: the seconds of a step, and the link's rate.
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.rates: dict[str, list[float]] = defaultdict(list)
        with ExitStack() as stack:
            runs = {name: stack.enter_context(self.start(name)) for name in ["alone", *jobs]}
            self.measure(runs)

    def start(self, name: str) -> AbstractContextManager[Run]:
        network = self.network
        if name.startswith("ddp"):
            return warmed_up("torch", network.training_in_torch(name), network.batch)
        return warmed_up(name, network.training(), network.batch)

    def measure(self, runs: dict[str, Run]) -> None:
        steps = self.effort.steps
        # The latest unlimited steps decide the link's rate.
        latest = {job: [runs[job].step_seconds(steps)] for job in self.jobs}
        first, *others = self.jobs
        order = [f"{first} half", first, "alone"]
        order += [turn for job in others for turn in (job, f"{job} half")]
        for number in self.effort.rounds():
            heavy = [f"{first} heavy"] if number < HEAVY_ROUNDS else []
            for turn in [*in_turn(number, order), *heavy]:
                job, _, load = turn.partition(" ")
                if job == "alone":
                    self.note_alone(runs[job].turn(steps))
                elif load:
                    transfer = {"half": HALF, "heavy": HEAVY}[load] * median(latest[job][-5:])
                    self.rates[turn].append(self.weight_bytes * BITS_PER_BYTE / transfer)
                    self.seconds[turn].append(runs[job].step_seconds(steps, self.rates[turn][-1]))
                else:
                    latest[job].append(runs[job].step_seconds(steps))
                    self.seconds[turn].append(latest[job][-1])

    def note_alone(self, runs: list[list[float]]) -> None:
        self.seconds["alone"].append(harmonic_mean([fmean(run) for run in runs]))
        self.seconds["lockstep"].append(in_lockstep(runs))

    def row(self, job: str) -> list[str]:
        free, limited = self.seconds[job], self.seconds[f"{job} half"]
        rates = self.rates[f"{job} half"]
        plain = plain_transfer.measure(self.weight_bytes, median(rates))
        bits = plain.seconds * median(rates)
        transfers = [bits / rate for rate in rates]
        rounds = zip(free, limited, transfers, strict=True)
        hidden = [1 - (slow - fast) / transfer for fast, slow, transfer in rounds]
        toll = plain.core_seconds - plain_transfer.measure(self.weight_bytes, None).core_seconds
        cells = [milliseconds(free), milliseconds(transfers), spread(hidden)]
        cells.append(f"{toll / plain.seconds:.1%}")
        for baseline in ("alone", "lockstep"):
            shares = [a / b for a, b in zip(self.seconds[baseline], free, strict=True)]
            cells.append("" if job.startswith("ddp") else spread(shares))
        return [self.network.name, job, str(len(free)), *cells]

    def samples(self) -> Iterator[Sample]:
        for turn, seconds in self.seconds.items():
            if turn.startswith(("tcp", "mpi")):
                rate = median(self.rates[turn]) if turn in self.rates else None
                alone = median(self.seconds["lockstep"][: len(seconds)])
                yield Sample(turn, (), rate, median(seconds), alone)


REPLICA_HEADINGS = ["Network", "Job", "Rounds", "Step", "Transfer alone", "Hidden"]
REPLICA_HEADINGS += ["The limiter's toll", "Scaling", "Scaling in lockstep"]
SHARD_HEADINGS = ["Job", "Rounds", "Step", "Purine's speed-up"]


class Shards:
    """Rounds of `--shard` over TCP and of PyTorch's FSDP, all on one link. The weights take half
    as long on it as a step of Purine alone."""

    def __init__(self, network: Network, ways: Sequence[str], effort: Effort) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        launches = {way: ("torch", network.training_in_torch(way)) for way in ways}
        launches["purine"] = ("tcp", network.training("--shard"))
        launches["alone"] = ("alone", network.training())
        with ExitStack() as stack:
            runs = {
                name: stack.enter_context(warmed_up(launch, command, network.batch))
                for name, (launch, command) in launches.items()
            }
            step = median(in_lockstep(runs["alone"].turn(effort.steps)) for _ in range(3))
            self.rate = network.weight_bytes() * BITS_PER_BYTE / (HALF * step)
            for number in effort.rounds():
                for name in in_turn(number, list(runs)):
                    self.seconds[name].append(in_lockstep(runs[name].turn(effort.steps, self.rate)))

    def rows(self) -> Iterator[list[str]]:
        ours = self.seconds["purine"]
        yield ["purine --shard", str(len(ours)), milliseconds(ours), ""]
        for way, theirs in self.seconds.items():
            if way.startswith("fsdp"):
                ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
                yield [way, str(len(theirs)), milliseconds(theirs), spread(ratios, ".2f")]

    def sample(self) -> Sample:
        seconds, alone = (median(self.seconds[name]) for name in ("purine", "alone"))
        return Sample("tcp half, sharded", ("--shard",), self.rate, seconds, alone)
