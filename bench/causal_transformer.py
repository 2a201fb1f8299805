"""The small causal transformer that the benchmarks of sequences train."""

import purine
from purine import Blob, nn, ops

VOCABULARY = 96
WIDTH = 128
HEADS = 4
LAYERS = 2
# What Purine pads the targets of uneven samples with.
PADDING = -100


def next_token_loss(logits: Blob, following: Blob) -> Blob:
    return ops.cross_entropy(logits.flatten(0, 1), following.flatten(), ignore_index=PADDING)


def build(length: int | str, longest: int, threads: int, seed: int = 0) -> purine.Model:
    """`length` is a number, or the name of a size that varies up to `longest`."""
    blocks = [
        nn.TransformerEncoderLayer(
            HEADS,
            dim_feedforward=4 * WIDTH,
            dropout=0.0,
            activation="gelu",
            norm_first=True,
            is_causal=True,
        )
        for _ in range(LAYERS)
    ]
    net = nn.Sequential(
        tokens=nn.Embedding(VOCABULARY, WIDTH, std=0.02),
        positions=nn.PositionEmbedding(max_length=longest),
        blocks=nn.Sequential(*blocks),
        norm=nn.LayerNorm(),
        head=nn.Linear(VOCABULARY),
    )
    return purine.Model(
        net,
        (length,),
        next_token_loss,
        input_dtype="int64",
        target_shape=(length,),
        target_dtype="int64",
        threads=threads,
        seed=seed,
    )
