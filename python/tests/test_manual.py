"""The manual's Python examples, as they stand there."""

import re
from pathlib import Path

import numpy as np
import pytest
from conftest import mlp

import purine

ROOT = Path(__file__).parents[2]


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a page's examples in order, with the names that it takes as given."""
    monkeypatch.chdir(tmp_path)

    def run(page, **names):
        text = (ROOT / page).read_text(encoding="utf-8")
        for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(compile(block, page, "exec"), names)
        return names

    return run


def test_the_readme_saves_a_trained_model(follow):
    follow("README.md")
    _, test = purine.data.sample()
    assert purine.Model.load("fashion.purine").evaluate(test)["accuracy"] > 0.75


def test_the_python_page(follow, points):
    train, _ = purine.data.sample()
    x, y = train.samples()[:640], train.targets()[:640]
    names = follow("docs/python.md", x=x, y=y, batch=points[0])
    assert purine.Model.load("m.purine").evaluate((x, y))["accuracy"] > 0.4
    assert names["step"](x=points[0])["dw"].shape == (4, 2)
    assert purine.Model(names["Gated"](3), (4,)).predict(points[0]).shape == (200, 3)


def test_the_page_on_ports(follow):
    names = follow("docs/ports.md")
    assert names["model"].predict(names["x"])["topic"].shape == (3, 3)


def test_the_training_page(follow, points):
    names = follow("docs/training.md", x=points[0], y=points[1])
    assert names["features"].shape == (200, 16) and max(names["history"]["val_auc"]) > 0.9


def test_the_store_descends(follow):
    weights = np.ones(3, "float32")
    given = {"purine": purine, "optim": purine.optim, "weights": weights, "batches": [1, 2]}
    follow("docs/key-value-store.md", **given, gradient=lambda w, batch: np.full_like(w, batch))
    np.testing.assert_allclose(weights, 1 - 0.1 * 1 - 0.1 * (0.9 * 1 + 2), rtol=1e-6)


def test_the_pages_on_jobs(follow, points):
    given = {"purine": purine, "nn": purine.nn, "ops": purine.ops, "optim": purine.optim}
    step = follow("docs/distributed.md", **given)["step"]
    assert step(x=points[0])["loss"] > step(x=points[0])["loss"]
    model = follow("docs/large-models.md", **given, model=mlp())["model"]
    assert model.fit(points, epochs=5, verbose=False)["accuracy"][-1] > 0.9
