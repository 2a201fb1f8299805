"""The simulation against cases that can be worked out by hand. PROGRAMS has the programs."""

import os

import pytest
from simulation import Link, Plan
from tasks import Task, step_seconds

NIN_BYTES = 4 * 966_986


def nin(ranks: int, *options: str) -> Plan:
    return Plan.of(f"{os.environ['PROGRAMS']}/purine", ["nin", "--batch-size=16", *options], ranks)


def in_a_ring(*tasks: Task) -> list[Task]:
    """Each waits for the one before it, and the first for the last of the step before."""
    for earlier, later in zip(tasks, tasks[1:], strict=False):
        earlier.same_step.append(later)
    tasks[-1].next_step.append(tasks[0])
    return list(tasks)


def test_a_transfer_that_the_next_step_needs_adds_its_time_and_its_latency() -> None:
    assert step_seconds(in_a_ring(Task({"core": 3}), Task({"out": 2}, latency=0.5))) == 5.5


def test_a_transfer_that_nothing_waits_for_is_hidden() -> None:
    transfer = Task({"out": 2})
    assert step_seconds([*in_a_ring(Task({"core": 3}, same_step=[transfer])), transfer]) == 3


@pytest.mark.parametrize(("window", "expected"), [(0, 12), (0.5, 12.5), (9, 16)])
def test_an_urgent_transfer_overtakes_all_but_the_window(window: float, expected: float) -> None:
    bulk = Task({"out": 5}, priority=1)
    early = Task({"core": 10}, same_step=[bulk])
    urgent = Task({"out": 1}, window=window)
    assert step_seconds([*in_a_ring(early, Task({"core": 1}), urgent), bulk]) == expected


def test_tasks_that_wait_for_each_other_are_reported() -> None:
    task = Task()
    task.same_step.append(task)
    with pytest.raises(RuntimeError, match="wait for each other"):
        step_seconds([task])


@pytest.mark.parametrize("options", [(), ("--shard",)])
def test_an_ideal_link_leaves_only_the_kernels(options: tuple[str, ...]) -> None:
    plan = nin(8, *options)
    ideal = Link(1e18, latency=0, seconds_per_message=0)
    assert plan.step_seconds(plan.work, ideal) == pytest.approx(1, rel=1e-6)


@pytest.mark.parametrize("ranks", [2, 8])
def test_ideal_kernels_leave_the_least_bytes_that_a_rank_can_send(ranks: int) -> None:
    link = Link(1e7, latency=0, seconds_per_message=0)
    least = 2 * (ranks - 1) / ranks * link.seconds(NIN_BYTES)
    assert nin(ranks).step_seconds(1e18, link) == pytest.approx(least, rel=0.15)


def test_a_large_sum_whose_memory_is_reused_does_not_wait_for_itself() -> None:
    purine = os.path.join(os.environ["PROGRAMS"], "purine")
    plan = Plan.of(purine, ["resnet18", "--batch-size=16", "--shard"], 3)
    ideal = Link(1e18, latency=0, seconds_per_message=0)
    assert plan.step_seconds(plan.work, ideal) == pytest.approx(1, rel=1e-6)
