"""A discrete-event simulation of a graph of tasks that is repeated step after step."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

# As in the executor.
IN_FLIGHT = 2
STEPS = 5


@dataclass(eq=False)
class Task:
    """It ends `latency` seconds after each of its resources has given it its seconds."""

    seconds: dict[str, float] = field(default_factory=dict)
    latency: float = 0
    # However urgent it is, it waits for up to so many seconds of what a resource already has to do.
    window: float = 0
    # The smallest goes first.
    priority: int = 0
    priority_per_step: int = 0
    # The tasks that wait for it.
    same_step: list["Task"] = field(default_factory=list)
    next_step: list["Task"] = field(default_factory=list)


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self.events: list[tuple[float, int, Callable[[], None]]] = []
        self.numbers = itertools.count()

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self.events, (self.now + seconds, next(self.numbers), action))

    def run(self) -> None:
        while self.events:
            self.now, _, action = heapq.heappop(self.events)
            action()


@dataclass
class Request:
    seconds_left: float
    done: Callable[[], None]


class Resource:
    """A core, or one direction of a link. It serves the most urgent request, and others wait."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.queue: list[tuple[int, int, Request]] = []
        self.served_until = 0.0
        self.busy_until = 0.0
        # An end that was foreseen before the latest interruption does not happen.
        self.interruptions = 0

    def backlog(self) -> float:
        return max(self.busy_until - self.clock.now, 0)

    def ask(self, priority: int, request: Request) -> None:
        self.busy_until = self.clock.now + self.backlog() + request.seconds_left
        if self.queue:
            self.queue[0][2].seconds_left -= self.clock.now - self.served_until
        self.served_until = self.clock.now
        heapq.heappush(self.queue, (priority, next(self.clock.numbers), request))
        if self.queue[0][2] is request:
            self.interruptions += 1
            self.serve()

    def serve(self) -> None:
        self.served_until = self.clock.now
        self.clock.after(self.queue[0][2].seconds_left, partial(self.end, self.interruptions))

    def end(self, interruptions: int) -> None:
        if interruptions != self.interruptions:
            return
        request = heapq.heappop(self.queue)[2]
        if self.queue:
            self.serve()
        request.done()


class Steps:
    def __init__(self, tasks: list[Task]) -> None:
        self.tasks = tasks
        self.clock = Clock()
        names = {name for task in tasks for name in task.seconds}
        self.resources = {name: Resource(self.clock) for name in names}
        self.ends: dict[int, float] = {}
        self.unfinished = [len(tasks)] * STEPS
        # Every task also waits for its step to be submitted.
        first = dict.fromkeys(tasks, 1)
        for task in tasks:
            for successor in task.same_step:
                first[successor] += 1
        later = dict(first)
        for task in tasks:
            for successor in task.next_step:
                later[successor] += 1
        self.waiting = [first, *(dict(later) for _ in range(STEPS - 1))]

    def count_down(self, tasks: list[Task], step: int) -> None:
        if step >= STEPS:
            return
        waiting = self.waiting[step]
        for task in tasks:
            waiting[task] -= 1
            if waiting[task] == 0:
                self.start(task, step)

    def start(self, task: Task, step: int) -> None:
        unserved = len(task.seconds)
        earliest_end = self.clock.now

        def served() -> None:
            nonlocal unserved
            unserved -= 1
            if unserved <= 0:
                delay = max(earliest_end - self.clock.now, 0) + task.latency
                self.clock.after(delay, partial(self.finish, task, step))

        priority = task.priority + step * task.priority_per_step
        for name, seconds in task.seconds.items():
            resource = self.resources[name]
            wait = min(task.window, resource.backlog())
            earliest_end = max(earliest_end, self.clock.now + wait + seconds)
            resource.ask(priority, Request(seconds, served))
        if not task.seconds:
            served()

    def finish(self, task: Task, step: int) -> None:
        self.count_down(task.next_step, step + 1)
        self.count_down(task.same_step, step)
        self.unfinished[step] -= 1
        if self.unfinished[step] == 0:
            self.ends[step] = self.clock.now
            self.count_down(self.tasks, step + IN_FLIGHT)


def step_seconds(tasks: list[Task]) -> float:
    """How long a step takes once the steps follow each other steadily."""
    steps = Steps(tasks)
    for step in range(IN_FLIGHT):
        steps.count_down(tasks, step)
    steps.clock.run()
    if len(steps.ends) < STEPS:
        raise RuntimeError("some tasks wait for each other")
    # The last step has none behind it to share its resources with, so it does not count.
    last = STEPS - 2
    return (steps.ends[last] - steps.ends[last - IN_FLIGHT]) / IN_FLIGHT
