"""bf16 on the CPU, and packed weights for prediction."""

import numpy as np
import pytest

import purine
from purine import nn, optim


def sequences():
    tokens = np.random.default_rng(0).integers(9, size=(16, 12))
    return tokens, tokens[:, 0] % 4


def transformer(**options):
    layer = nn.TransformerEncoderLayer(2, dim_feedforward=64, dropout=0.1)
    net = nn.Sequential(nn.Embedding(9, 64), layer, lambda x: x.mean(1), nn.Linear(4))
    model = purine.Model(net, (12,), input_dtype="int64")
    model.configure(**options)
    return model


def losses(model):
    adam = optim.Adam(0.003)
    return model.fit(sequences(), epochs=8, batch_size=8, optimizer=adam, verbose=False)["loss"]


def test_a_transformer_learns_in_bf16_as_in_f32(monkeypatch):
    monkeypatch.setenv("PURINE_EMULATE_BF16", "1")
    model = transformer(dtype="bf16")
    exact, rounded = losses(transformer()), losses(model)
    assert exact != rounded
    assert exact[-1] < 0.8 * exact[0]
    np.testing.assert_allclose(rounded, exact, atol=0.03)
    assert {weight.dtype.name for weight in model.state_dict().values()} == {"float32"}
    assert model.predict(sequences()[0]).dtype == np.float32


def test_a_graph_rounds_its_products_to_bf16(monkeypatch):
    monkeypatch.setenv("PURINE_EMULATE_BF16", "1")
    g = purine.Graph(dtype="bf16")
    product = g.input("x", ("batch", 32)) @ g.parameter("w", np.eye(32, dtype="float32"))
    found = g.compile({"y": product})(x=np.full((2, 32), 257, "float32"))["y"]
    np.testing.assert_array_equal(found, 256)


def test_a_processor_without_the_type_warns_and_computes_in_f32(monkeypatch):
    monkeypatch.setenv("PURINE_ISA", "portable")
    for dtype in "bf16", "f16":
        with pytest.warns(UserWarning, match="computes in f32"):
            model = transformer(dtype=dtype)
        assert losses(model) == losses(transformer())
    with pytest.raises(ValueError, match="f32, bf16 or f16"):
        transformer(dtype="int64")


def test_prediction_follows_the_weights_at_any_batch_size():
    random = np.random.default_rng(1)
    model = purine.Model(nn.Sequential(nn.Linear(75, bias=False)), (131,))
    (name,) = model.state_dict()
    for batch in 1, 7, 40:
        weight = random.normal(size=(75, 131)).astype("float32")
        model.load_state_dict({name: weight})
        x = random.normal(size=(batch, 131)).astype("float32")
        np.testing.assert_allclose(model.predict(x), x @ weight.T, atol=1e-4)
