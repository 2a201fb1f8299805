"""Replicated loops, collectives, shards and replicas of pipelines give what one process does."""

import numpy as np
import pytest

import purine
from purine import ops

SCRIPT = """
import numpy as np, purine
from purine import nn, ops, optim

rank, ranks = purine.rank(), purine.world_size()
x = np.random.default_rng(0).normal(size=(22, 4)).astype("float32")


def own_loop(replicate):
    g = purine.Graph(threads=1, distributed=replicate)
    encode = nn.Sequential(nn.Dropout(0.2), nn.Linear(3))
    samples = g.input("x", ("batch", 4))
    first, second = (ops.normalize(encode(samples)) for _ in range(2))
    loss = ops.cross_entropy(first @ second.T * 3, g.arange("batch"))
    outputs = {"loss": loss, "first": first}
    step = g.compile(outputs, optim.Adam(0.01).minimize(loss), replicate=replicate)
    for ends in [0, 5, 6, 8, 11], [11, 11, 14, 20, 22]:
        mine = slice(ends[rank], ends[rank + 1])
        found = step(x=x[mine] if replicate else x[ends[0] : ends[-1]])
    rows = found["first"] if replicate else found["first"][mine.start - 11 : mine.stop - 11]
    return [found["loss"], rows, *g.state_dict().values()]


def pipeline(distributed):
    net = nn.Sequential(nn.Linear(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4))
    model = purine.Model(net, (4,), threads=1)
    model.configure(distributed=distributed)
    batch = 8
    if distributed:
        model.configure(parallel=purine.Parallel(places={"2": "1/cpu:0"}, replicas=2))
        batch = [5, 3][rank // 2]
    model.fit((x, x.argmax(1)), epochs=2, batch_size=batch, verbose=False)
    return [model.evaluate((x, x.argmax(1)))["loss"], *model.state_dict().values()]


def shards(distributed):
    layer = nn.TransformerEncoderLayer(2, dim_feedforward=128, dropout=0.1)
    net = nn.Sequential(nn.Embedding(9, 64), layer, lambda x: x.mean(1), nn.Linear(4))
    model = purine.Model(net, ("length",), input_dtype="int64", threads=1)
    parallel = purine.Parallel(shard=distributed, recompute=distributed)
    model.configure(distributed=distributed, parallel=parallel)
    texts = [np.arange(2 + index % 3) + index % 5 for index in range(22)]
    data = {"x": texts, "y": x.argmax(1)}
    batch = [4, 1, 2, 1][rank] if distributed else 8
    for _ in range(2):
        history = model.fit(data, epochs=1, batch_size=batch, validation_data=data, verbose=False)
    measured = [history["val_loss"], model.evaluate(data)["loss"], model.predict({"x": texts})]
    return [*measured, *model.state_dict().values()]


for run in own_loop, pipeline, shards:
    for found, expected in zip(run(True), run(False), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)

g = purine.Graph(threads=1)
terms = []
for member in range(ranks):
    with g.on(f"{member}/cpu:0"):
        terms.append(g.input(f"x{member}", ("batch", 4)))
pieces = ops.reduce_scatter(terms, dim=1)
step = g.compile({f"piece{member}": piece for member, piece in enumerate(pieces)})
print(step({f"x{rank}": np.arange(4)[None] + rank})[f"piece{rank}"].item())
"""


def test_four_ranks_compute_what_one_process_does(processes):
    assert processes.results(4, processes.script(SCRIPT)) == [6, 10, 14, 18]


def test_collectives_pass_gradients_between_devices():
    g = purine.Graph()
    terms = []
    for device in range(2):
        with g.on(f"cpu:{device}"):
            terms.append(g.parameter(f"w{device}", [1.0 + device, 5.0]))
    first, second = ops.all_gather(ops.all_reduce(terms))
    (grad,) = g.gradients((first * second).sum(), terms[:1])
    found = g.compile({"first": first, "grad": grad})()
    np.testing.assert_array_equal(found["first"], [3, 10, 3, 10])
    np.testing.assert_array_equal(found["grad"], [12, 40])


def test_a_graph_of_this_process_alone_cannot_be_replicated():
    g = purine.Graph(distributed=False)
    with pytest.raises(ValueError, match="distributed=False"):
        g.compile({"total": g.input("x", ("batch",)).sum()}, replicate=True)
