"""The networks that are compared, and the batches that they are timed on."""

from dataclasses import dataclass

# Every contestant takes the same step of SGD, at a rate that cannot diverge.
RATE, MOMENTUM, DECAY = 1e-3, 0.9, 1e-4


@dataclass(frozen=True)
class Workload:
    batch: int
    sample: tuple[int, int, int]
    classes: int
    in_zoo: bool = True

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return (self.batch, *self.sample)


WORKLOADS = {
    "mlp": Workload(64, (1, 28, 28), 10),
    "lenet": Workload(64, (1, 28, 28), 10),
    "nin": Workload(64, (3, 32, 32), 10),
    "googlenet": Workload(16, (3, 224, 224), 1000),
    "resnet18": Workload(16, (3, 224, 224), 1000),
    # Purine's twins of these two are in runtime/examples/benchmark_networks.rs.
    "vgg": Workload(24, (3, 75, 91), 37, in_zoo=False),
    "mobilenet": Workload(32, (3, 128, 128), 100, in_zoo=False),
}

# The kernel size and the three widths of each block. None stands for the number of classes.
NIN = [(5, 192, 160, 96), (5, 192, 192, 192), (3, 192, 192, None)]

# By stage: the widths of one, three_reduce, three, five_reduce, five and pool_proj in each block.
INCEPTION = {
    3: [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)],
    4: [
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ],
    5: [(256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)],
}

# The width and the first stride of each stage.
RESNET = [(64, 1), (128, 2), (256, 2), (512, 2)]

# The width and the number of convolutions of each stage, and then the hidden layer's width.
VGG, VGG_HIDDEN = [(44, 2), (90, 2), (150, 3), (210, 3)], 300

# The width and the stride of each depthwise and pointwise pair.
MOBILENET = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2)]
MOBILENET += [(512, 1)] * 5 + [(1024, 2), (1024, 1)]


@dataclass(frozen=True)
class Transformer:
    batch: int
    length: int
    vocabulary: int
    width: int
    heads: int
    layers: int


# What two hosts train. A step takes one core about as long as NIN's, and has twice its bytes.
GPT = Transformer(batch=8, length=128, vocabulary=1024, width=192, heads=3, layers=4)
