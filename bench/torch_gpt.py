"""The GPT that is trained on two hosts. `torch_gpt.py FILE` imports it and saves it as a graph."""

# mypy: disallow-subclassing-any=False

import sys

import torch
from catalog import GPT
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(GPT.width)
        self.attention_in = nn.Linear(GPT.width, 3 * GPT.width)
        self.attention_out = nn.Linear(GPT.width, GPT.width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(GPT.width),
            nn.Linear(GPT.width, 4 * GPT.width),
            nn.GELU(),
            nn.Linear(4 * GPT.width, GPT.width),
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.attention_in(self.attention_norm(x)).chunk(3, 2)
        heads = [part.unflatten(2, (GPT.heads, -1)).transpose(1, 2) for part in parts]
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(GPT.vocabulary, GPT.width)
        self.positions = nn.Parameter(torch.zeros(GPT.length, GPT.width))
        self.blocks = nn.Sequential(*[Block() for _ in range(GPT.layers)])
        self.head = nn.Sequential(nn.LayerNorm(GPT.width), nn.Linear(GPT.width, GPT.vocabulary))

    def forward(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.head(self.blocks(self.tokens(x) + self.positions))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits}


def example(batch: int) -> dict[str, Tensor]:
    tokens, following = torch.randint(GPT.vocabulary, (2, batch, GPT.length))
    return {"x": tokens, "labels": following}


if __name__ == "__main__":
    import purine

    purine.from_torch(Gpt(), example(GPT.batch)).save(sys.argv[1])
