"""Checks the simulation against measured jobs, and uses it for jobs that are too large to run."""

import gc
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import plain_transfer
from hosts import BITS_PER_BYTE
from job_networks import Network
from overlap import Sample
from printing import print_table
from simulation import Link, Plan

TOLERANCE = 0.15

RANKS = (2, 8, 64, 256, 1024)
# With the batch of each rank.
NETWORKS = {"resnet18": 32, "vit": 16}
GIGABITS = (10, 100)
FLOPS_PER_SECOND = 1e12


def measured_link(size: int, bits_per_second: float | None) -> Link:
    """The link between two hosts, as a plain transfer finds it. No job has a say in this."""
    transfer = plain_transfer.measure(size, bits_per_second)
    rate = size * BITS_PER_BYTE / transfer.seconds
    return Link(rate, core_seconds_per_byte=transfer.core_seconds / (2 * size))


def check(samples: dict[Network, list[Sample]]) -> bool:
    """Prints both steps for each sample, and returns whether all agree."""
    rows, errors = [], []
    for network in samples:
        work_alone = Plan.of(network.purine, network.arguments, 1).work
        for sample in samples[network]:
            plan = Plan.of(network.purine, [*network.arguments, *sample.options], 2)
            link = measured_link(network.weight_bytes(), sample.bits_per_second)
            simulated = plan.step_seconds(work_alone / sample.seconds_alone, link)
            errors.append(simulated / sample.seconds - 1)
            steps = [f"{1e3 * step:.0f} ms" for step in (sample.seconds, simulated)]
            rows.append([network.name, sample.label, *steps, f"{errors[-1]:+.1%}"])
    print("\nThe simulation against the measured steps")
    print_table(["Network", "Job and load", "Measured", "Simulated", "Error"], rows)
    return max(map(abs, errors)) <= TOLERANCE


def steps_on_each_link(purine: str, case: tuple[str, str, int]) -> list[float]:
    network, weights, ranks = case
    arguments = [network, f"--batch-size={NETWORKS[network]}"]
    plan = Plan.of(purine, arguments + ["--shard"] * (weights == "sharded"), ranks)
    return [plan.step_seconds(FLOPS_PER_SECOND, Link(gigabits * 1e9)) for gigabits in GIGABITS]


def print_scaling(purine: str) -> None:
    """The speed of N ranks, as a share of N times one rank's."""
    jobs = list(product(NETWORKS, ("replicated", "sharded")))
    cases = [(network, "replicated", 1) for network in NETWORKS]
    cases += [(network, weights, ranks) for network, weights in jobs for ranks in RANKS]
    # Looking for garbage among the events would take as long as playing them.
    with ProcessPoolExecutor(initializer=gc.disable) as pool:
        steps = dict(zip(cases, pool.map(partial(steps_on_each_link, purine), cases), strict=True))
    rows = []
    for (network, weights), (link, gigabits) in product(jobs, enumerate(GIGABITS)):
        alone = steps[network, "replicated", 1][link]
        shares = [f"{alone / steps[network, weights, ranks][link]:.0%}" for ranks in RANKS]
        rows.append([network, f"{1e3 * alone:.0f} ms", weights, f"{gigabits} Gbit/s", *shares])
    print(f"\nSimulated scaling, with ranks of {FLOPS_PER_SECOND / 1e12:g} TFLOP/s")
    print_table(["Network", "Step alone", "Weights", "Link", *(f"{n:,}" for n in RANKS)], rows)
