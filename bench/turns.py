"""Training runs that take turns on the same two cores.

Each has a pair of hosts to itself, and is stopped between its turns. So it starts and warms up only
once, and turns can be short enough for the machine's slow drifts to cancel out.
"""

import os
import queue
import re
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

from hosts import Hosts, started, two_hosts

# A turn's first steps are left for the caches, queues and windows to settle.
SETTLING_STEPS = 1
# A transport takes longer to notice that a fast link has become slow.
SLOWING_STEPS = 2
WARM_UP_STEPS = 1
SPEED = re.compile(r"Speed: ([\d.]+) samples/sec")


class Log:
    """The steps that a process reports, each timed by the process itself."""

    def __init__(self, process: "subprocess.Popen[str]", samples: int) -> None:
        self.samples = samples
        self.other_lines: list[str] = []
        # When each step was heard of, and its seconds. None follows the last.
        self.steps: queue.SimpleQueue[tuple[float, float] | None] = queue.SimpleQueue()
        threading.Thread(target=self.read, args=(process,), daemon=True).start()

    def read(self, process: "subprocess.Popen[str]") -> None:
        for line in process.stdout or ():
            if speed := SPEED.search(line):
                self.steps.put((time.monotonic(), self.samples / float(speed[1])))
            else:
                self.other_lines.append(line)
        self.steps.put(None)

    def steps_after(self, moment: float, count: int) -> list[float]:
        """Waits for so many steps that began after a moment, and gives their seconds."""
        found: list[float] = []
        while len(found) < count:
            step = self.steps.get()
            if step is None:
                raise RuntimeError(f"the run ended early:\n{''.join(self.other_lines)}")
            end, seconds = step
            if end - seconds >= moment:
                found.append(seconds)
        return found


class Run:
    """A job of two ranks, which has one log, or two independent processes with one each."""

    def __init__(self, hosts: Hosts, logs: Sequence[Log]) -> None:
        self.hosts = hosts
        self.logs = logs

    def turn(self, steps: int, bits_per_second: float | None = None) -> list[list[float]]:
        """The seconds of so many steps in each log, on a link of this rate."""
        slows = bits_per_second is not None and not self.hosts.limited
        settling = SLOWING_STEPS if slows else SETTLING_STEPS
        self.hosts.limit(bits_per_second)
        self.hosts.signal(signal.SIGCONT)
        start = time.monotonic()
        times = [log.steps_after(start, settling + steps) for log in self.logs]
        self.hosts.signal(signal.SIGSTOP)
        return [seconds[settling:] for seconds in times]

    def step_seconds(self, steps: int, bits_per_second: float | None = None) -> float:
        return fmean(self.turn(steps, bits_per_second)[0])


@contextmanager
def warmed_up(launch: str, command: Sequence[str], batch: int) -> Iterator[Run]:
    """A run that awaits its first turn. `batch` is for each host.

    `launch` is `tcp` or `torch` for torchrun's variables, `mpi`, or `alone` for no job at all.
    """
    with two_hosts() as hosts:
        # The TCP transport keeps its writes small by itself.
        if launch != "tcp":
            hosts.keep_packets_below_the_burst()
        if launch == "alone":
            commands = [[*hosts.on(host), *command] for host in (0, 1)]
        elif launch == "mpi":
            commands = hosts.under_mpich(os.environ["PURINE_TEST_MPIEXEC"], command)
        else:
            commands = hosts.ranks(command)
        with started(commands) as processes:
            if launch == "alone":
                run = Run(hosts, [Log(process, batch) for process in processes])
            else:
                run = Run(hosts, [Log(processes[0], 2 * batch)])
            try:
                run.turn(WARM_UP_STEPS)
                yield run
            finally:
                hosts.signal(signal.SIGKILL)
