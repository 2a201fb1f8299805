"""This process's part in a job that `mpirun`, torchrun or `srun` started.

The job is joined when it is first needed, and left when the interpreter exits. A script that no
launcher started is a job of one rank, and so is a process that a rank starts after joining.
"""

import atexit
import contextlib
import json
import os
import signal
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from . import _background, _purine
from ._progress import note, say

_joined: _purine.Job | None = None
# In a forked process, the job of the rank that it was forked from.
_inherited: _purine.Job | None = None
_joining = threading.RLock()
# Workers join only when they first need the job, which may be after they have loaded their data.
_SECONDS_FOR_WORKERS = 600


def init(
    *,
    transport: Literal["auto", "mpi", "tcp"] = "auto",
    timeout: float = 60.0,
    interface: str | None = None,
    ports: tuple[int, int] | None = None,
) -> None:
    """Joins the job with other settings than the defaults. It must come before all else.

    `transport` is by default MPI under an MPI launcher, and TCP under any other. `timeout` is the
    seconds that a rank may be missing or silent, though not how long it may be slow. `interface`
    and `ports`, the first and the last, say where TCP listens.
    """
    global _joined
    with _joining:
        if _joined:
            raise RuntimeError("the job is joined already: call purine.init() once, and first")
        _joined = _background.call_cancellable(
            lambda cancel: _purine.Job.join(transport, timeout, interface, ports, cancel, note)
        )
        if variable := _joined.variable_for_children():
            os.environ[variable[0]] = variable[1]


def _job() -> _purine.Job:
    with _joining:
        if not _joined:
            init()
        assert _joined
        return _joined


def _of_rank() -> _purine.Job:
    """A forked process, such as a loader's worker, knows which rank it works for."""
    return _inherited or _job()


def _leave_the_job_to_the_parent() -> None:
    global _joined, _inherited, _joining
    _joining = threading.RLock()
    if _joined and _joined.variable_for_children():
        _inherited = _joined
        _joined = _purine.Job.alone()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_job_to_the_parent)


def _serve_unless_a_worker() -> None:
    """As in MXNet, a server or the scheduler does its work at import, and then ends the process."""
    # The commands join by themselves, with their own flags.
    if sys.argv and Path(sys.argv[0]).stem in ("purine", "purine-run"):
        return
    if _purine.Job.launched_as_worker():
        return
    try:
        init(timeout=_SECONDS_FOR_WORKERS)
        # A signal reaches all processes, and the workers need their servers for a checkpoint.
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, signal.SIG_IGN)
        _job().serve()
    except (RuntimeError, ValueError) as error:
        say(f"error: {error}")
        os._exit(2 if isinstance(error, ValueError) else 1)
    # The script may catch exceptions around its imports, and must not go on as a worker.
    sys.stdout.flush()
    os._exit(0)


def rank() -> int:
    """This process's number in the job, from 0."""
    return _of_rank().rank


def local_rank() -> int:
    """This process's number among those of the job on its machine."""
    return _of_rank().local_rank


def world_size() -> int:
    """The number of workers in the job."""
    return _of_rank().size


def all_gather(value: Any) -> list[Any]:
    """Every rank's value, on every rank. It is for small values, which travel as JSON."""
    text = json.dumps(value, default=_plain)
    return [json.loads(each) for each in _background.call(_of_rank().all_gather, text)]


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
    return value.tolist()


def barrier() -> None:
    """Returns when every rank has called it."""
    all_gather(None)


@atexit.register
def _leave() -> None:
    _background.finish_saving()
    if not _joined:
        return
    uncaught = getattr(sys, "last_value", None)
    if uncaught:
        _joined.fail(_background.describe(uncaught))
    elif _joined.variable_for_children() and _joined.leave_at_exit():
        return
    try:
        # A launcher may return as soon as the job has finished.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        # Newer interpreters start no thread once they are exiting.
        _joined.finish()
    except RuntimeError as error:
        if not uncaught:
            say(f"error: {error}")
            # An exception here would leave the exit status at 0.
            sys.stdout.flush()
            os._exit(1)


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """How a model's training is spread over devices and ranks, beyond plain replicas."""

    places: dict[str, str] = field(default_factory=dict)
    """Moves layers, and those after them, to places: `{"nin2": "1/cpu:0"}`."""
    replicas: int | None = None
    """Runs so many copies of a pipeline, in a job with that many times its ranks."""
    micro_batches: int = 1
    """Cuts each device's batch into parts: to save memory, or with `places` to form a pipeline."""
    recompute: bool = False
    """Saves memory by computing most activations again in the backward pass."""
    shard: bool = False
    """Keeps only a share of the weights, gradients and optimiser state on each rank."""
    balance: bool = False
    """Measures each device, and divides the global batch to match."""
    owner: str | None = None
    """The one place that sums the gradients and updates all weights."""
    asynchronous: bool = False
    """Applies each rank's gradients as they arrive, as MXNet's `dist_async` does."""
    staleness: int | None = None
    """With `asynchronous`: the most steps that a rank may be ahead of the slowest."""
    sync_batch_norm: bool = False
    """Lets batch norm see the global batch."""
    wire_dtype: Literal["f32", "f16", "bf16"] = "f32"
    """How gradients and weights travel."""
    two_bit: float | None = None
    """Sends each gradient in two bits, which stand for this threshold."""

    def __post_init__(self) -> None:
        if self.staleness is not None and not self.asynchronous:
            raise ValueError("staleness needs asynchronous=True")
        if self.replicas is not None and self.replicas < 1:
            raise ValueError(f"there must be at least one replica, not {self.replicas}")
