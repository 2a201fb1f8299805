"""Loops of the user's own over the emulator's stand-in for NCCL."""

from pathlib import Path

import pytest

from purine import _purine

EMULATOR = Path(_purine.__file__).resolve().parent / "deps/emulator"

SCRIPT = """
import numpy as np
import purine
from purine import ops, optim

rank = purine.rank()
samples = np.random.default_rng(0).normal(size=(7, 4)).astype("float32")


def train(device, x, **options):
    g = purine.Graph(threads=1, distributed=bool(options))
    with g.on(device):
        weight = g.parameter("w", np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3))
        loss = ops.tanh(g.input("x", ("batch", 4)) @ weight).mean()
        updates = optim.SGD(0.5).minimize(loss)
    step = g.compile({"loss": loss}, updates=updates, **options)
    return [step(x=x)["loss"] for _ in range(4)]


found = train(f"gpu:{rank}", np.split(samples, [5])[rank], replicate=True)
np.testing.assert_allclose(found, train("cpu:0", samples), atol=1e-5)

g = purine.Graph(threads=1)
terms = []
for member in range(2):
    with g.on(f"{member}/gpu:{member}"):
        terms.append(g.input(f"x{member}", (4,)))
wholes = ops.all_gather(ops.reduce_scatter(terms))
step = g.compile({f"whole{member}": whole for member, whole in enumerate(wholes)})
print(step({f"x{rank}": np.arange(4) + rank})[f"whole{rank}"].tolist())
"""


@pytest.mark.skipif(not EMULATOR.is_dir(), reason="the Rust tests have not set the emulator up")
def test_replicated_steps_and_collectives_between_gpus_use_nccl(processes, monkeypatch, tmp_path):
    monkeypatch.setenv("PURINE_CUDA_PATH", str(EMULATOR))
    monkeypatch.setenv("PURINE_KERNEL_CACHE", str(EMULATOR / "cache"))
    monkeypatch.setenv("PURINE_EMULATOR_LOG", str(tmp_path / "calls"))
    assert processes.results(2, processes.script(SCRIPT)) == [[1, 3, 5, 7]] * 2
    calls = (tmp_path / "calls").read_text()
    assert all(f"nccl {kind}" in calls for kind in ("AllReduce", "Reduce(0)", "Broadcast(0)"))
