"""Today's models, as torchvision, timm and Hugging Face define them, with random weights.

`torch_modules.py NAME FILE` saves one for Purine, or with the ending `.onnx` for any runtime.
"""

import sys
from collections.abc import Callable

import torch
from catalog import IMPORTED, PREDICTORS, Imported
from torch import Tensor, nn


class FirstOutput(nn.Module):
    """A Hugging Face model as a function from tokens to one tensor."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tokens: Tensor) -> Tensor:
        first: Tensor = self.inner(input_ids=tokens)[0]
        return first


class Recurrent(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.table = nn.Embedding(vocabulary, 256)
        self.lstm = nn.LSTM(256, 512, num_layers=2, batch_first=True)
        self.head = nn.Linear(512, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(self.table(tokens))[0])
        return logits


def from_torchvision(name: str) -> nn.Module:
    import torchvision

    module: nn.Module = torchvision.models.get_model(name)
    return module


def from_timm(name: str) -> nn.Module:
    import timm

    module: nn.Module = timm.create_model(name)
    return module


def bert() -> nn.Module:
    """The size that is known as BERT-Small, with its dropout."""
    import transformers

    config = transformers.BertConfig(
        hidden_size=512, num_hidden_layers=4, num_attention_heads=8, intermediate_size=2048
    )
    return FirstOutput(transformers.BertForSequenceClassification(config))


def minilm() -> nn.Module:
    import transformers

    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    return FirstOutput(transformers.BertModel(config, add_pooling_layer=False))


def gpt(workload: Imported) -> nn.Module:
    """It has no dropout, with which PyTorch's attention would store its scores."""
    import transformers

    config = transformers.GPT2Config(
        vocab_size=workload.vocabulary,
        n_positions=workload.sample[0],
        n_embd=384,
        n_layer=4,
        n_head=6,
        activation_function="gelu_pytorch_tanh",
        attn_pdrop=0,
        embd_pdrop=0,
        resid_pdrop=0,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    return FirstOutput(transformers.GPT2LMHeadModel(config))


MODULES: dict[str, Callable[[], nn.Module]] = {
    "resnet50": lambda: from_torchvision("resnet50"),
    "mobilenet_v3": lambda: from_torchvision("mobilenet_v3_large"),
    "convnext": lambda: from_timm("convnext_tiny"),
    "vit": lambda: from_timm("vit_tiny_patch16_224"),
    "bert": bert,
    "gpt_256": lambda: gpt(IMPORTED["gpt_256"]),
    "gpt_2048": lambda: gpt(IMPORTED["gpt_2048"]),
    "lstm": lambda: Recurrent(IMPORTED["lstm"].vocabulary),
    "minilm": minilm,
}


def random_samples(workload: Imported, batch: int) -> Tensor:
    shape = (batch, *workload.sample)
    return torch.randint(workload.vocabulary, shape) if workload.vocabulary else torch.randn(shape)


def random_labels(workload: Imported) -> Tensor:
    tokens = workload.sample if workload.by_token else ()
    return torch.randint(workload.classes, (workload.batch, *tokens))


def save(name: str, path: str) -> None:
    module = MODULES[name]()
    example = random_samples({**IMPORTED, **PREDICTORS}[name], 2)
    if path.endswith(".onnx"):
        varying = ({0: torch.export.Dim("batch")},)
        torch.onnx.export(
            module.eval(), (example,), path, dynamic_shapes=varying, external_data=False
        )
    else:
        import purine

        purine.from_torch(module, example).save(path)


if __name__ == "__main__":
    save(*sys.argv[1:])
