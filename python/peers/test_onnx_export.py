"""Exported ONNX files pass ONNX's checker, and ONNX Runtime gives Purine's answers from them."""

import json
import os

import numpy as np
import onnx
import onnxruntime
import pytest
from cases import Case
from test_ops import GENERATORS, activation, listed, mapped, running_batch_norm

import purine
from purine import nn, ops

CASES = int(os.environ.get("PURINE_CASES", 60)) // 3


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def runtime(path):
    """A function that runs the file on those of its inputs that it reads."""
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)

    def run(feeds):
        read = {each.name: feeds[each.name] for each in session.get_inputs()}
        read = {name: x.astype("uint8") if x.dtype == bool else x for name, x in read.items()}
        names = [each.name for each in session.get_outputs()]
        return dict(zip(names, session.run(None, read), strict=True))

    return run


def assert_agree(found, expected, what=""):
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        assert found[name].shape == wanted.shape, what
        assert found[name].dtype == ("uint8" if wanted.dtype == bool else wanted.dtype), what
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(found[name], wanted, rtol=1e-4, atol=1e-4, err_msg=what)
        else:
            np.testing.assert_array_equal(found[name], wanted, err_msg=what)


def wired(function, arguments, shape_of):
    g, feeds = purine.Graph(threads=1), {}

    def blob(array):
        feeds[name := f"x{len(feeds)}"] = np.asarray(array)
        return g.input(name, shape_of(array.shape), array.dtype)

    args, kwargs = mapped(blob, arguments)
    outputs = {f"y{i}": each for i, each in enumerate(listed(function(*args, **kwargs)))}
    return g, outputs, feeds


def all_named(shape):
    return [n if n == 1 else f"n{n}" for n in shape]


def some_named(shape):
    """A convolution's and a norm's channels must be numbers."""
    return [*shape[:2], *all_named(shape[2:])]


def with_names_if_it_can(function, arguments):
    for shape_of in (all_named, some_named):
        try:
            return wired(function, arguments, shape_of)
        except (ValueError, TypeError):
            continue
    return wired(function, arguments, list)


@pytest.mark.parametrize("name", ops.__all__)
def test_an_op(name, path):
    function = running_batch_norm if name == "batch_norm" else getattr(ops, name)
    for seed in range(CASES):
        arguments = GENERATORS.get(name, activation)(Case(f"{name} {seed}"))
        # The number of chunks depends on the size, so a name suits only some sizes.
        has_names = seed % 2 and name != "chunk"
        g, outputs, feeds = (
            with_names_if_it_can(function, arguments)
            if has_names
            else wired(function, arguments, list)
        )
        g.save(path, outputs)
        expected = g.compile(outputs, training=False)(feeds)
        assert_agree(runtime(path)(feeds), expected, f"seed {seed}")


@pytest.mark.parametrize(
    "name", ["mlp", "lenet", "nin", "googlenet", "resnet18", "resnet50", "vit"]
)
def test_a_network_of_the_zoo_at_two_batch_sizes(name, path):
    model = purine.Model.zoo(name, (3, 32, 32), 7, threads=1)
    model.save(path)
    run = runtime(path)
    for batch in (1, 3):
        x = Case(batch).floats(batch, 3, 32, 32)
        assert_agree(run({"x": x}), {"output": model.predict(x)})


def test_the_zoo_s_gpt_at_two_batch_sizes(path):
    model = purine.Model.zoo("gpt", (19,), threads=1)
    model.save(path)
    run = runtime(path)
    for shape in [(1, 19), (2, 19)]:
        x = Case(0).indices(256, *shape)
        assert_agree(run({"x": x}), {"output": model.predict(x)})


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("is_masked", [False, True], ids=["whole", "masked"])
def test_a_recurrent_layer_with_padding_anywhere(name, bias, is_masked, path):
    g = purine.Graph(threads=1)
    layer = getattr(nn, name)(6, num_layers=2, bidirectional=True, bias=bias)
    x = g.input("x", ["batch", "length", 5])
    start = g.input("start", [4, "batch", 6])
    mask = g.input("mask", ["batch", "length"], bool) if is_masked else None
    output, last = layer(x, (start, 2 * start) if name == "LSTM" else start, mask=mask)
    outputs = {f"y{i}": each for i, each in enumerate([output, *listed(last)])}
    g.save(path, outputs)
    assert [node.op_type for node in onnx.load(path).graph.node].count(name) == 4
    run, step = runtime(path), g.compile(outputs, training=False)
    for batch, length in [(1, 1), (4, 7), (3, 12)]:
        c = Case(length)
        feeds = {"x": c.floats(batch, length, 5), "start": c.floats(4, batch, 6)}
        if is_masked:
            feeds["mask"] = c.floats(batch, length) > -0.4
            feeds["mask"][1:2] = False
        assert_agree(run(feeds), step(feeds))


def test_a_transformer_at_other_lengths_imports_back_and_trains(path):
    net = nn.Sequential(
        nn.Embedding(20, 16),
        nn.PositionEmbedding(32),
        nn.TransformerEncoderLayer(nhead=2, dim_feedforward=24, dropout=0.1),
        lambda x: x.mean(1),
        nn.Linear(2),
    )
    model = purine.Model(net, ["length"], input_dtype="int64", threads=1)
    model.save(path)
    run, loaded = runtime(path), purine.Model.load(path, threads=1)
    assert loaded.state_dict().keys() == model.state_dict().keys()
    for batch, length in [(1, 3), (5, 17)]:
        x = Case(length).indices(20, batch, length)
        assert_agree(run({"x": x}), {"output": model.predict(x)})
        assert_agree(run({"x": x}), {"output": loaded.predict(x)})
    x = Case(0).indices(10, 64, 6) + 10 * (y := np.arange(64) % 2)[:, None]
    loaded.fit((x, y), epochs=10, batch_size=16, optimizer=purine.optim.Adam(0.01))
    assert (loaded.predict(x).argmax(1) == y).all()


def test_images_of_any_size(path):
    def net(x):
        small = ops.max_pool2d(nn.Conv2d(4, 3, stride=2)(x), 3, 2, ceil_mode=True)
        small = nn.GroupNorm(2)(ops.avg_pool2d(small, 2, padding=1, ceil_mode=True))
        large = nn.ConvTranspose2d(2, 3, stride=2)(small)
        modes = ["nearest", "bilinear", "bicubic"]
        return ops.cat([ops.interpolate(large, x.shape[2:], mode=mode) for mode in modes], 1)

    g = purine.Graph(threads=1)
    outputs = {"output": net(g.input("x", ["batch", 3, "height", "width"]))}
    g.save(path, outputs)
    dims = onnx.load(path).graph.output[0].type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in dims] == ["batch", 6, "height", "width"]
    run, step = runtime(path), g.compile(outputs, training=False)
    for shape in [(1, 3, 4, 9), (2, 3, 21, 14), (3, 3, 16, 31)]:
        feeds = {"x": Case(0).floats(*shape)}
        assert_agree(run(feeds), step(feeds))


def test_class_names_and_preprocessing_are_in_the_metadata(path):
    model = purine.Model.zoo("lenet", classes=2, threads=1)
    model.classes = ["cat", "dög"]
    model.fit((Case(0).indices(256, 8, 1, 28, 28).astype("uint8"), np.arange(8) % 2), epochs=1)
    model.save(path)
    entries = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    metadata = json.loads(entries["purine.metadata"])
    assert metadata["classes"] == ["cat", "dög"]
    assert metadata["preprocessing"]["x"] == "pixels"
