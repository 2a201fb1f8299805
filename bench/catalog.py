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


@dataclass(frozen=True)
class Imported:
    """A module that PyTorch's libraries define, and that Purine imports. See torch_modules.py."""

    batch: int
    sample: tuple[int, ...]
    classes: int
    # If there is one, a sample is tokens.
    vocabulary: int = 0
    # Whether each token has a class, and not the whole sample.
    by_token: bool = False
    optimizer: str = "adamw"


IMPORTED = {
    "resnet50": Imported(8, (3, 224, 224), 1000, optimizer="sgd"),
    "mobilenet_v3": Imported(32, (3, 224, 224), 1000, optimizer="sgd"),
    "convnext": Imported(8, (3, 160, 160), 1000),
    "vit": Imported(16, (3, 224, 224), 1000),
    "bert": Imported(8, (128,), 2, vocabulary=30522),
    "gpt_256": Imported(8, (256,), 2048, vocabulary=2048, by_token=True),
    "gpt_2048": Imported(1, (2048,), 2048, vocabulary=2048, by_token=True),
    "lstm": Imported(32, (64,), 1000, vocabulary=1000, by_token=True),
}

# For prediction. MiniLM gives an embedding, and has no classes.
PREDICTORS = {"resnet50": IMPORTED["resnet50"], "minilm": Imported(1, (128,), 0, vocabulary=30522)}


def batch_of(network: str) -> int:
    return WORKLOADS[network].batch if network in WORKLOADS else IMPORTED[network].batch
