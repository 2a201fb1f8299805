"""PyTorch's training step, as the benchmark times it: `torch_step.py NETWORK MODE DTYPE`."""

import sys
from collections.abc import Callable

import torch
from catalog import DECAY, IMPORTED, MOMENTUM, RATE, WORKLOADS
from stopwatch import memory_mib, serve
from torch import Tensor, nn
from torch_modules import MODULES, random_labels, random_samples
from torch_networks import build


def optimizer_for(net: nn.Module, name: str) -> torch.optim.Optimizer:
    if name in IMPORTED and IMPORTED[name].optimizer == "adamw":
        return torch.optim.AdamW(net.parameters(), RATE, weight_decay=DECAY, fused=True)
    return torch.optim.SGD(net.parameters(), RATE, MOMENTUM, weight_decay=DECAY, fused=True)


def random_batch(name: str) -> tuple[Tensor, Tensor]:
    if name in IMPORTED:
        return random_samples(IMPORTED[name], IMPORTED[name].batch), random_labels(IMPORTED[name])
    workload = WORKLOADS[name]
    return torch.randn(workload.shape), torch.randint(workload.classes, (workload.batch,))


def main(name: str, mode: str, dtype: str = "f32") -> None:
    idle = memory_mib("VmRSS")
    net = MODULES[name]().train() if name in IMPORTED else build(name)
    samples, labels = random_batch(name)
    if mode != "eager" and samples.dim() == 4:
        samples = samples.to(memory_format=torch.channels_last)
        for filters in (tensor for tensor in net.parameters() if tensor.dim() == 4):
            filters.data = filters.data.to(memory_format=torch.channels_last)
    optimizer = optimizer_for(net, name)

    def eager_loss(samples: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bf16"):
            return nn.functional.cross_entropy(net(samples).flatten(0, -2), labels.flatten())

    loss: Callable[[Tensor, Tensor], Tensor] = eager_loss
    if mode == "compiled":
        loss = torch.compile(eager_loss, dynamic=False)

    def train(steps: int) -> None:
        for _ in range(steps):
            torch.autograd.backward(loss(samples, labels))
            optimizer.step()
            optimizer.zero_grad()

    serve(train, len(samples), {"idle": idle})


if __name__ == "__main__":
    main(*sys.argv[1:])
