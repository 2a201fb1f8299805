"""One rank of a job in PyTorch: `torch_ranks.py nin|gpt BATCH WAY`.

It trains until it is ended, and logs the speed of each step as purine-run does. The ways are:

  ddp          DistributedDataParallel as it comes
  ddp-tuned    with small buckets, which the gradients are views of
  fsdp         the GPT under `fully_shard`, block by block
  fsdp-kept    the same, keeping the gathered weights for the backward pass
  fsdp-whole   the whole GPT as one unit

With `+compiled` after its name, a way also compiles each block of the GPT.
"""

import sys
import time
from collections.abc import Callable

import torch
import torch.distributed
import torch_gpt
from catalog import DECAY, MOMENTUM, RATE, WORKLOADS
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch_networks import build

TUNED_BUCKET_MB = 0.25

Training = tuple[Callable[[], Tensor], torch.optim.Optimizer]


def replicated(module: nn.Module, way: str) -> nn.Module:
    if way == "ddp":
        return nn.parallel.DistributedDataParallel(module)
    return nn.parallel.DistributedDataParallel(
        module, bucket_cap_mb=TUNED_BUCKET_MB, gradient_as_bucket_view=True
    )


def sharded(module: torch_gpt.Gpt, way: str) -> nn.Module:
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    units = [module] if way == "fsdp-whole" else [*module.blocks, module]
    for unit in units:
        fully_shard(unit, mesh=mesh, reshard_after_forward=way == "fsdp")
    return module


def nin(batch: int, way: str) -> Training:
    workload = WORKLOADS["nin"]
    samples = torch.randn(batch, *workload.sample).to(memory_format=torch.channels_last)
    labels = torch.randint(workload.classes, (batch,))
    net = replicated(build("nin").to(memory_format=torch.channels_last), way)
    sgd = torch.optim.SGD(net.parameters(), RATE, MOMENTUM, weight_decay=DECAY, fused=True)
    return lambda: nn.functional.cross_entropy(net(samples), labels), sgd


def gpt(batch: int, way: str) -> Training:
    way, _, compiled = way.partition("+")
    module = torch_gpt.Gpt()
    if compiled:
        for block in module.blocks:
            block.compile(dynamic=False)
    net = sharded(module, way) if way.startswith("fsdp") else replicated(module, way)
    example = torch_gpt.example(batch)
    return lambda: net(**example)["loss"], torch.optim.AdamW(net.parameters(), RATE, fused=True)


def main(network: str, batch: str, way: str) -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    samples = int(batch) * torch.distributed.get_world_size()
    loss, optimizer = {"nin": nin, "gpt": gpt}[network](int(batch), way)
    while True:
        start = time.perf_counter()
        torch.autograd.backward(loss())
        optimizer.step()
        optimizer.zero_grad()
        if torch.distributed.get_rank() == 0:
            print(f"Speed: {samples / (time.perf_counter() - start):.2f} samples/sec", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
