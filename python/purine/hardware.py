"""Devices, and how GPUs compute."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from . import _purine, job

Devices: TypeAlias = str | Sequence[str]


@dataclass(frozen=True, kw_only=True)
class GpuOptions:
    """How GPUs compute."""

    dtype: Literal["f32", "bf16", "f16"] = "f32"
    """What activations and products are kept in. Weights stay float32."""
    tf32: bool = False
    """Lets float32 products round their factors to ten bits, and so run on tensor cores."""
    deterministic: bool = False
    """Gives the same bits in every run, as CPUs always do."""
    cudnn: bool = True
    """Whether convolutions and attention use cuDNN, where it is installed."""
    graphs: bool = True
    """Whether runs of kernels are replayed as CUDA graphs."""
    nccl: bool | None = None
    """Whether NCCL carries collectives between the ranks' GPUs. By default it does where it can."""


def gpus() -> list[str]:
    """This machine's GPUs, such as `["gpu:0"]`. Without a driver there are none."""
    try:
        return _purine.gpus()
    except (RuntimeError, ValueError):
        return []


def device_names(devices: Devices) -> list[str]:
    if devices in ("gpu", "cuda"):
        found, rank, ranks = _purine.gpus(), job.local_rank(), job._of_rank().local_size
        start, end = rank * len(found) // ranks, (rank + 1) * len(found) // ranks
        return found[start : max(end, start + 1)]
    names = devices.split(",") if isinstance(devices, str) else devices
    return ["cpu:0" if name == "cpu" else str(name).strip() for name in names]
