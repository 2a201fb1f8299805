"""The networks in PyTorch, with Purine's parameter names, so that one safetensors file fits both.

Layers are lazy: like Purine's, they take their input width from the first batch.
"""

from collections.abc import Callable

import torch
from catalog import INCEPTION, MOBILENET, NIN, RESNET, VGG, VGG_HIDDEN, WORKLOADS
from torch import Tensor, nn


class Chain(nn.Sequential):
    """Named layers in a row. Each call adds to the end."""

    def then(self, name: str, *layers: nn.Module) -> "Chain":
        """The first layer gets the name. The others have no parameters, so any name will do."""
        for index, layer in enumerate(layers):
            self.add_module(f"{name}_{index}" if index else name, layer)
        return self

    def normalised(self, suffix: str, convolution: nn.Module, *rest: nn.Module) -> "Chain":
        return self.then(f"conv{suffix}", convolution).then(
            f"bn{suffix}", nn.LazyBatchNorm2d(), *rest
        )

    def averaged(self) -> "Chain":
        return self.then("average", nn.AdaptiveAvgPool2d(1), nn.Flatten())


def conv(width: int, kernel: int, stride: int = 1, bias: bool = True, groups: int = 1) -> nn.Module:
    return nn.LazyConv2d(width, kernel, stride, kernel // 2, groups=groups, bias=bias)


def relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def halve() -> nn.Module:
    return nn.MaxPool2d(3, stride=2, ceil_mode=True)


def mlp(classes: int) -> Chain:
    net = Chain().then("flat", nn.Flatten())
    net.then("fc1", nn.LazyLinear(128), relu()).then("fc2", nn.LazyLinear(64), relu())
    return net.then("fc3", nn.LazyLinear(classes))


def lenet(classes: int) -> Chain:
    net = Chain().then("conv1", nn.LazyConv2d(20, 5), nn.Tanh(), nn.MaxPool2d(2))
    net.then("conv2", nn.LazyConv2d(50, 5), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten())
    return net.then("fc1", nn.LazyLinear(500), nn.Tanh()).then("fc2", nn.LazyLinear(classes))


def nin(classes: int) -> Chain:
    net = Chain()
    for number, (kernel, first, second, third) in enumerate(NIN, 1):
        block = Chain().then("conv", conv(first, kernel), relu())
        block.then("cccp1", conv(second, 1), relu())
        block.then("cccp2", conv(third or classes, 1), relu())
        net.then(f"nin{number}", block, *([halve(), nn.Dropout(0.5)] if third else []))
    return net.averaged()


class Inception(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        layers = map(conv, widths, (1, 1, 3, 1, 5, 1))
        self.one, self.three_reduce, self.three, self.five_reduce, self.five, self.pool_proj = (
            layers
        )
        self.pool = nn.MaxPool2d(3, stride=1, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        three = self.three(torch.relu_(self.three_reduce(x)))
        five = self.five(torch.relu_(self.five_reduce(x)))
        return torch.relu_(torch.cat((self.one(x), three, five, self.pool_proj(self.pool(x))), 1))


def googlenet(classes: int) -> Chain:
    net = Chain().then("conv1", conv(64, 7, stride=2), relu(), halve())
    net.then("conv2_reduce", conv(64, 1), relu()).then("conv2", conv(192, 3), relu())
    for stage, blocks in INCEPTION.items():
        net.then(f"pool{stage - 1}", halve())
        for letter, widths in zip("abcde", blocks, strict=False):
            net.then(f"inception{stage}{letter}", Inception(widths))
    return net.averaged().then("drop", nn.Dropout(0.4)).then("fc", nn.LazyLinear(classes))


class Residual(nn.Module):
    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(width, 3, stride, bias=False), nn.LazyBatchNorm2d()
        self.conv2, self.bn2 = conv(width, 3, bias=False), nn.LazyBatchNorm2d()
        projection = [conv(width, 1, stride, bias=False), nn.LazyBatchNorm2d()]
        self.downsample = nn.Sequential(*(projection if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        inner = torch.relu_(self.bn1(self.conv1(x)))
        return torch.relu_(self.bn2(self.conv2(inner)).add_(self.downsample(x)))


def resnet18(classes: int) -> Chain:
    net = Chain().normalised("1", conv(64, 7, 2, bias=False), relu(), nn.MaxPool2d(3, 2, 1))
    for number, (width, stride) in enumerate(RESNET, 1):
        net.then(f"layer{number}", nn.Sequential(Residual(width, stride), Residual(width, 1)))
    return net.averaged().then("fc", nn.LazyLinear(classes))


def vgg(classes: int) -> Chain:
    net = Chain()
    for stage, (width, count) in enumerate(VGG, 1):
        for number in range(1, count + 1):
            net.then(f"stage{stage}_conv{number}", conv(width, 3), relu())
        net.then(f"pool{stage}", nn.MaxPool2d(2))
    net.then("flat", nn.Flatten()).then("fc1", nn.LazyLinear(VGG_HIDDEN), relu(), nn.Dropout(0.5))
    return net.then("fc2", nn.LazyLinear(classes))


def mobilenet(classes: int) -> Chain:
    inputs = 32
    net = Chain().normalised("1", conv(inputs, 3, 2, bias=False), relu())
    for number, (width, stride) in enumerate(MOBILENET, 1):
        block = Chain().normalised("1", conv(inputs, 3, stride, bias=False, groups=inputs), relu())
        net.then(f"block{number}", block.normalised("2", conv(width, 1, bias=False), relu()))
        inputs = width
    return net.averaged().then("fc", nn.LazyLinear(classes))


NETWORKS: list[Callable[[int], Chain]] = [mlp, lenet, nin, googlenet, resnet18, vgg, mobilenet]


def build(name: str) -> nn.Module:
    """The network for its workload, in training mode, with every parameter made."""
    workload = WORKLOADS[name]
    net = next(network for network in NETWORKS if network.__name__ == name)(workload.classes)
    with torch.no_grad():
        net.eval()(torch.zeros(1, *workload.sample))
    for layer in net.modules():
        # PyTorch's default start lets the signal die out in the deep networks without batch norm.
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return net.train()
