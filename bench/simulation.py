"""Plays rank 0's real plan against a model of the links, and gives the time of a step.

Every node, edge and priority is the planner's. The other ranks are taken to keep pace with rank 0,
so each sends what rank 0 would send in its place, at the same moment. Of their links, only the
traffic of an owner is played: one copy of a slice from every other rank, and one back to each.
"""

import json
import subprocess
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import tasks
from hosts import BITS_PER_BYTE
from tasks import Task

# A kernel takes as long to move one byte as for this much arithmetic.
FLOPS_PER_BYTE = 10
# Ahead of every kernel: the network's thread interrupts them.
INTERRUPT = -1
# What a transport has handed to a link cannot be overtaken. See docs/transports.md.
WINDOW_SECONDS = 8e-3
WINDOW_BYTES = (128 << 10, 8 << 20)


@dataclass(frozen=True)
class Link:
    """Each rank's connection to a switch that is never the limit, with one rate each way."""

    bits_per_second: float
    latency: float = 25e-6
    seconds_per_message: float = 10e-6
    # What each byte takes from the kernels, where the network has no core of its own.
    core_seconds_per_byte: float = 0

    def seconds(self, size: int) -> float:
        return size * BITS_PER_BYTE / self.bits_per_second

    @property
    def window_seconds(self) -> float:
        narrowest, widest = map(self.seconds, WINDOW_BYTES)
        return min(max(WINDOW_SECONDS, narrowest), widest)


@dataclass(frozen=True)
class Message:
    is_send: bool
    peer: int
    # As `Channel` in runtime/compile/src/message.rs names it.
    channel: str
    number: int
    size: int
    priority: int
    priority_per_step: int


@dataclass
class Node:
    """A line of `purine inspect --nodes`. Nodes name each other by their lines."""

    name: str
    priority: int
    flops: float
    bytes_moved: int
    reads: list[int]
    same_step: list[int]
    next_step: list[int]
    message: Message | None

    @property
    def work(self) -> float:
        return 0 if self.message else self.flops + FLOPS_PER_BYTE * self.bytes_moved


@dataclass
class Plan:
    ranks: int
    nodes: list[Node]

    @classmethod
    def of(cls, purine: str, arguments: Sequence[str], ranks: int) -> "Plan":
        command = [purine, "inspect", *arguments, "--train", f"--ranks={ranks}", "--nodes"]
        lines = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
        nodes = []
        for fields in map(json.loads, lines):
            message = fields.pop("message")
            nodes.append(Node(**fields, message=message and Message(**message)))
        return cls(ranks, nodes)

    @property
    def work(self) -> float:
        return sum(node.work for node in self.nodes)

    def step_seconds(self, work_per_second: float, link: Link) -> float:
        return tasks.step_seconds(Job(self, work_per_second, link).tasks)


class Job:
    """The tasks of one step."""

    def __init__(self, plan: Plan, work_per_second: float, link: Link) -> None:
        self.nodes = plan.nodes
        self.readers = {read: node for node in plan.nodes for read in node.reads}
        self.peers = plan.ranks - 1
        self.work_per_second = work_per_second
        self.link = link
        self.tasks: list[Task] = []
        # For each node. A message is posted once its edges allow, and then has yet to travel.
        self.starts = [self.add(Task()) if it.message else self.kernel(it) for it in plan.nodes]
        self.ends = list(self.starts)
        self.messages = {line: it.message for line, it in enumerate(plan.nodes) if it.message}
        # For each message, what tells the other end of it.
        self.notices: dict[int, Task] = {}
        for line, message in self.messages.items():
            self.ends[line] = self.transfer(message)
            self.notices[line] = self.notice(message, self.starts[line])
            self.notices[line].same_step.append(self.ends[line])
        for node, end in zip(plan.nodes, self.ends, strict=True):
            end.same_step += [self.starts[line] for line in node.same_step]
            end.next_step += [self.starts[line] for line in node.next_step]
        self.mirror_sums()
        self.mirror_gradients("Gradient")
        self.answer_gradients()
        self.mirror_gradients("ShardGradient")
        self.mirror_requests("ShardGradient")
        self.mirror_requests("ShardWeights")
        self.await_updates()

    def add(self, task: Task) -> Task:
        self.tasks.append(task)
        return task

    def kernel(self, node: Node) -> Task:
        return self.add(Task({"core": node.work / self.work_per_second}, priority=node.priority))

    def notice(self, message: Message, posting: Task) -> Task:
        """In a sharded step, a receiver asks for each message with a small one of its own."""
        if message.is_send or not message.channel.startswith("Shard"):
            return posting
        link = self.link
        request = Task({"out": link.seconds_per_message}, link.latency, link.window_seconds)
        posting.same_step.append(request)
        return self.add(request)

    def transfer(self, message: Message) -> Task:
        link = self.link
        one_copy = link.seconds(message.size) + link.seconds_per_message
        seconds = {"out" if message.is_send else "in": one_copy}
        if message.is_send and message.channel.endswith("Gradient"):
            seconds[f"into {message.peer}"] = self.peers * one_copy
        if not message.is_send and message.channel.endswith("Weights"):
            seconds[f"out of {message.peer}"] = self.peers * one_copy
        task = Task(seconds, link.latency, link.window_seconds)
        task.priority = message.priority
        task.priority_per_step = message.priority_per_step
        if link.core_seconds_per_byte:
            handling = Task({"core": message.size * link.core_seconds_per_byte}, priority=INTERRUPT)
            task.same_step.append(self.add(handling))
        return self.add(task)

    def by_number(self, channel: str, *, is_send: bool) -> dict[int, list[int]]:
        """The lines of one kind of message, by their number."""
        lines = defaultdict(list)
        for line, message in self.messages.items():
            if (message.channel, message.is_send) == (channel, is_send):
                lines[message.number].append(line)
        return dict(lines)

    def mirror_sums(self) -> None:
        """Where all ranks send to all, the others do so when rank 0 does."""
        sends = self.by_number("Sum", is_send=True)
        for number, receives in self.by_number("Sum", is_send=False).items():
            send = sends[number][0]
            # A send that comes later may reuse the memory of these receives, and so wait for them.
            if send < min(receives):
                self.starts[send].same_step += [self.ends[line] for line in receives]
            else:
                self.mirror_own_term(receives)

    def mirror_gradients(self, channel: str) -> None:
        for receives in self.by_number(channel, is_send=False).values():
            self.mirror_own_term(receives)

    def mirror_own_term(self, receives: list[int]) -> None:
        """The others send their terms of rank 0's slice when its own term is ready."""
        first = min(receives)
        for own in (read for read in self.readers[first].reads if read < first):
            self.ends[own].same_step += [self.ends[line] for line in receives]

    def answer_gradients(self) -> None:
        """An owner sends a replica's weights once it has all their gradients."""
        sends = self.by_number("Gradient", is_send=True)
        for number, (receive,) in self.by_number("Weights", is_send=False).items():
            self.ends[sends[number][0]].same_step.append(self.ends[receive])

    def mirror_requests(self, channel: str) -> None:
        """The others ask for a message of rank 0's when it asks for the one before."""
        receives = self.by_number(channel, is_send=False)
        numbers = sorted(receives)
        for number, sends in self.by_number(channel, is_send=True).items():
            if earlier := bisect_left(numbers, number):
                request = self.notices[receives[numbers[earlier - 1]][0]]
                request.same_step += [self.ends[line] for line in sends]

    def await_updates(self) -> None:
        """An owner sends sharded weights only once it has all the gradients of the step before."""
        updates: dict[int, Task] = defaultdict(lambda: self.add(Task()))
        for line, message in self.messages.items():
            if (message.channel, message.is_send) == ("ShardGradient", True):
                self.ends[line].same_step.append(updates[message.peer])
            if (message.channel, message.is_send) == ("ShardWeights", False):
                updates[message.peer].next_step.append(self.ends[line])
