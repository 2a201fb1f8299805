"""Every op and layer against PyTorch's, in values and gradients, on generated cases."""

import math
import os

import index_cases
import math_cases
import numpy as np
import pytest
import torch
import volume_cases
from cases import Case, Fixed, call, each, positive, two
from torch.nn import functional

import purine
from purine import nn, ops, optim

CASES = int(os.environ.get("PURINE_CASES", 60))


def comparison(c):
    a, b = two(c, c.shape())
    return call(*(x.astype(c.choice(["float32", "int64"])) for x in (a, b)))


def matmul(c):
    (m, k, n), leading = c.shape(3, 3), c.shape(0, 2)
    a, b = ([*c.partial(leading).shape, *own] for own in ([m, k], [k, n]))
    return call(c.floats(*c.choice([a, a, a, [k]])), c.floats(*c.choice([b, b, b, [k]])))


def attention(c):
    leading, (queries, keys, width) = c.shape(0, 2), c.shape(3, 3)
    keys = queries = c.choice([40, 70, 130]) if c.random() < 0.15 else queries
    keys = c.choice([keys, c.size()])
    sizes = [(queries, width), (keys, width), (keys, c.size())]
    own = [*c.partial(leading).shape, queries, keys]
    mask = c.choice([None, None, c.floats(*own), c.floats(*own) > -0.5])
    if c.random() < 0.2:
        samples, groups = c.size(), c.size()
        heads = [groups * c.randint(1, 3), groups, groups]
        blobs = [c.floats(samples, n, *each) for n, each in zip(heads, sizes, strict=True)]
        return call(*blobs, is_causal=c.flag(), enable_gqa=True)
    blobs = [c.floats(*leading, *each) for each in sizes]
    return call(*blobs, mask, is_causal=mask is None and c.flag(), scale=c.maybe(0.3))


def convolution(c, transposed):
    groups, kernel, stride = c.choice([1, 1, 2, 3]), c.pair(1, 4), c.pair(1, 3)
    inputs, outputs = c.size(), c.size()
    options = {
        "stride": stride,
        "padding": c.pair(0, 2),
        "dilation": c.pair(1, 2),
        "groups": groups,
    }
    if transposed:
        options["output_padding"] = tuple(c.randrange(each) for each in stride)
    filters = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    bias = c.maybe(c.floats(groups * outputs))
    return call(c.images(groups * inputs, 7), c.floats(*filters, *kernel), bias, **options)


def pooling(c, **options):
    kernel = c.pair(1, 4)
    padding = tuple(c.randint(0, each // 2) for each in kernel)
    stride = c.maybe(c.pair(1, 3))
    return call(c.images(least=4), kernel, stride, padding, ceil_mode=c.flag(), **options)


def interpolate(c):
    mode = c.choice(["nearest", "bilinear", "bicubic"])
    size = c.choice([{"size": c.pair(1, 30)}, {"scale_factor": float(c.randint(1, 3))}])
    return call(c.images(), mode=mode, align_corners=c.flag() if mode[0] == "b" else None, **size)


def layer_norm(c):
    x = c.floats(*c.shape(0, 3), c.size() + 2)
    own = x.shape[c.randrange(x.ndim) :]
    return call(x + 3, own, c.maybe(c.floats(*own)), c.maybe(c.floats(*own)), c.choice([1e-5, 0.1]))


def group_norm(c):
    groups = c.randint(1, 4)
    x = c.floats(c.randint(1, 3), groups * (c.size() + 2), *c.shape(0, 2))
    return call(x, groups, c.floats(x.shape[1]), c.maybe(c.floats(x.shape[1])))


def batch_norm(c):
    x = c.floats(c.size() + 4, c.size(), *c.choice([(), c.pair(1, 6)]))
    return call(x, c.floats(x.shape[1]), c.floats(x.shape[1]), eps=c.choice([1e-5, 0.1]))


def running_batch_norm(x, weight, bias, eps):
    states = [x.graph.state(name, 1.0, weight.shape) for name in ("mean", "variance")]
    return ops.batch_norm(x, *states, weight, bias, eps=eps)


def members(c):
    """Their sizes divide evenly among them."""
    count = c.randint(1, 3)
    shape = [count * size for size in c.shape(1, 2)]
    return [c.floats(*shape) for _ in range(count)]


def joined(c, same):
    x = c.x(1, 4)
    dim = c.dim(x, same)
    sizes = [list(x.shape) for _ in range(c.randint(1, 3))]
    for shape in [] if same else sizes:
        shape[dim] = c.size()
    return call([c.floats(*shape) for shape in sizes], dim)


def split(c):
    x = c.x()
    dim = c.dim(x)
    cut = c.randint(1, x.shape[dim])
    return call(x, c.choice([cut, [n for n in (cut, x.shape[dim] - cut) if n]]), dim)


def narrow(c):
    x = c.x()
    dim = c.dim(x)
    start = c.randrange(x.shape[dim])
    return call(x, dim, start, c.randint(1, x.shape[dim] - start))


def slicing(c):
    (x, dim, start, length), _ = narrow(c)
    start, end = c.choice([start, start - x.shape[dim], None]), c.choice([start + length, 99, None])
    return call(x, dim, start, end, c.randint(1, 3))


def pad(c):
    mode = c.choice(["constant", "reflect", "replicate", "circular"])
    if mode != "constant":
        return call(c.images(least=4), [c.randint(0, 3) for _ in range(4)], mode)
    x = c.floats(*[n + 2 for n in c.shape(1, 3)])
    return call(x, [c.randint(-1, 3) for _ in range(2 * c.randint(1, x.ndim))], value=c.maybe(1.5))


def gather(c):
    x = c.x(1, 4)
    dim, shape = c.dim(x), [c.choice([n, c.randint(1, n)]) for n in x.shape]
    shape[dim] = c.size()
    return call(x, dim, c.indices(x.shape[dim], *shape))


def cross_entropy(c):
    x = 3 * c.x(2, 4)
    labels, ignored = c.indices(x.shape[1], x.shape[0], *x.shape[2:]), c.choice([-100, -100, -1])
    if c.flag():
        labels.flat[1::3] = ignored
    options = {"reduction": c.reduction(), "label_smoothing": c.choice([0.0, 0.0, 0.2])}
    weight = c.maybe(positive(c.floats(x.shape[1])).view(Fixed))
    return call(x, labels, weight, ignore_index=ignored, **options)


def entropy(c, logits):
    x = 3 * c.x()
    target, weight = 1 / (1 + np.exp(c.floats(*x.shape))), positive(c.partial(x.shape)).view(Fixed)
    more = {"pos_weight": c.maybe(positive(c.floats(x.shape[-1])).view(Fixed))} if logits else {}
    x = x if logits else np.clip(1 / (1 + np.exp(x)), 0.01, 0.99)
    return call(x, target, c.maybe(weight), reduction=c.reduction(), **more)


def activation(c):
    """Serves every op that has no generator of its own."""
    return call(c.x() * c.choice([1, 30]))


GENERATORS = {
    **math_cases.GENERATORS,
    **index_cases.GENERATORS,
    **volume_cases.GENERATORS,
    **each("add sub mul maximum minimum", lambda c: call(*two(c, c.shape()))),
    "div": lambda c: call(c.partial(s := c.shape()), positive(c.partial(s))),
    **each("eq ne lt le gt ge logical_and logical_or", comparison),
    "where": lambda c: call(c.mask(s := c.shape()), *two(c, s)),
    "masked_fill": lambda c: call(x := c.x(), c.mask(x.shape), c.choice([2.0, -math.inf])),
    **each("neg exp square abs relu logical_not stop_gradient", lambda c: call(c.tied(c.x(0)))),
    **each("log sqrt rsqrt", lambda c: call(positive(c.x()) * c.choice([1e-3, 1, 1e6]))),
    "pow": lambda c: c.choice(
        [call(c.tied(c.x()), c.randint(0, 4)), call(positive(c.x()), c.uniform(-2, 3))]
    ),
    "clamp": lambda c: call(c.tied(c.x()), *c.choice([(-1, 1), (None, 0.3), (0, None)])),
    "leaky_relu": lambda c: call(c.x(), c.uniform(-1, 2)),
    "gelu": lambda c: call(c.x() * c.choice([1, 8]), approximate=c.choice(["none", "tanh"])),
    **each("softmax log_softmax", lambda c: call(x := c.x() * c.choice([1, 20]), c.dim(x))),
    "dropout": lambda c: c.choice([call(c.x(), 0.0), call(c.x(), 0.5, False)]),
    **each(
        "sum mean amax amin",
        lambda c: c.choice([call(x := c.tied(c.x())), *[call(x, c.dims(x), c.flag())] * 3]),
    ),
    **each(
        "max min argmax argmin",
        lambda c: c.choice([call(x := c.tied(c.x())), *[call(x, c.dim(x), c.flag())] * 3]),
    ),
    "matmul": matmul,
    "linear": lambda c: call(
        x := c.x(1, 4), c.floats(n := c.size(), x.shape[-1]), c.maybe(c.floats(n))
    ),
    "scaled_dot_product_attention": attention,
    "conv2d": lambda c: convolution(c, False),
    "conv_transpose2d": lambda c: convolution(c, True),
    "max_pool2d": pooling,
    "avg_pool2d": lambda c: pooling(c, count_include_pad=c.flag()),
    "global_avg_pool2d": lambda c: call(c.images()),
    "interpolate": interpolate,
    "batch_norm": batch_norm,
    "layer_norm": layer_norm,
    "group_norm": group_norm,
    "local_response_norm": lambda c: call(c.images(), c.randint(1, 6), 0.3, 0.6, 1.5),
    "reshape": lambda c: call(x := c.x(2), [x.shape[0], -1, x.shape[-1]]),
    "flatten": lambda c: call(x := c.x(), *sorted(c.choices(range(x.ndim), k=2))),
    "squeeze": lambda c: c.choice([call(x := c.x()), call(x, c.dim(x))]),
    "unsqueeze": lambda c: call(x := c.x(), c.dim(x, 1)),
    "transpose": lambda c: call(x := c.x(), c.dim(x), c.dim(x)),
    "permute": lambda c: call(x := c.x(), c.sample(range(x.ndim), x.ndim)),
    "broadcast_to": lambda c: call(c.partial(s := c.shape()), s),
    **each("cat concat", lambda c: joined(c, False)),
    "stack": lambda c: joined(c, True),
    "all_reduce": lambda c: call(members(c)),
    "reduce_scatter": lambda c: call(members(c), c.choice([0, -1])),
    "all_gather": lambda c: call(members(c), c.choice([0, -1])),
    "split": split,
    "chunk": lambda c: call(x := c.x(), c.randint(1, 4), c.dim(x)),
    "narrow": narrow,
    "slice": slicing,
    "pad": pad,
    "gather": gather,
    "embedding": lambda c: call(c.indices(n := c.size(), *c.shape(0, 3)), c.floats(n, c.size())),
    "cross_entropy": cross_entropy,
    **each(
        "mse_loss l1_loss",
        lambda c: call(x := c.tied(c.x()), c.tied(c.floats(*x.shape)), reduction=c.reduction()),
    ),
    "binary_cross_entropy": lambda c: entropy(c, False),
    "binary_cross_entropy_with_logits": lambda c: entropy(c, True),
    "accuracy": lambda c: call(
        x := c.x(2, 2), c.indices(x.shape[1], len(x)), c.randint(1, x.shape[1])
    ),
    "cast": lambda c: call(c.tied(3 * c.x()), c.choice(["int64", "bool"])),
    "copy": lambda c: call(c.x(), "cpu:1"),
}

SPELLED_OTHERWISE = {
    **math_cases.SPELLED_OTHERWISE,
    **index_cases.SPELLED_OTHERWISE,
    **volume_cases.SPELLED_OTHERWISE,
    "accuracy": lambda x, y, k: (x.topk(k).indices == y[:, None]).any(1).double().mean(),
    "all_reduce": lambda xs: [sum(xs)] * len(xs),
    "reduce_scatter": lambda xs, dim: sum(xs).chunk(len(xs), dim),
    "all_gather": lambda xs, dim: [torch.cat(xs, dim)] * len(xs),
    "batch_norm": lambda x, w, b, eps: functional.batch_norm(x, None, None, w, b, True, eps=eps),
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    "copy": lambda x, place: x.clone(),
    "global_avg_pool2d": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "slice": torch.ops.aten.slice,
    "stop_gradient": torch.detach,
}


def mapped(convert, value):
    if isinstance(value, list | tuple):
        return type(value)(mapped(convert, each) for each in value)
    if isinstance(value, dict):
        return {key: mapped(convert, each) for key, each in value.items()}
    return convert(value) if isinstance(value, np.ndarray) else value


def assert_close(found, expected, what):
    expected = expected.detach().numpy()
    assert found.shape == expected.shape, what
    assert found.dtype == ("float32" if expected.dtype == "float64" else expected.dtype), what
    if expected.dtype.kind != "f":
        return np.testing.assert_array_equal(found, expected, err_msg=what)
    scale = max(1, np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5 * scale, err_msg=what)


def listed(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def compare(ours, theirs, arguments, c):
    """PyTorch works in float64. The gradient is that of a random weighting of the first result."""
    g, feeds, blobs, tensors = purine.Graph(), {}, [], []

    def blob(array):
        feeds[name := f"x{len(feeds)}"] = np.asarray(array)
        blobs.append(g.input(name, array.shape, array.dtype))
        return blobs[-1]

    def tensor(array):
        floats = array.dtype == "float32"
        tensors.append(torch.tensor(np.asarray(array), dtype=torch.float64 if floats else None))
        return tensors[-1].requires_grad_(floats and not isinstance(array, Fixed))

    (args, kwargs), (their_args, their_kwargs) = mapped(blob, arguments), mapped(tensor, arguments)
    found, expected = listed(ours(*args, **kwargs)), listed(theirs(*their_args, **their_kwargs))
    if expected[0].requires_grad:
        weights = c.floats(*expected[0].shape)
        (expected[0] * torch.tensor(weights)).sum().backward()
        reached = [i for i, each in enumerate(tensors) if each.grad is not None]
        found += g.gradients(ops.sum(found[0] * weights), [blobs[i] for i in reached])
        expected += [tensors[i].grad for i in reached]
    values = g.compile({str(i): each for i, each in enumerate(found)})(feeds)
    for (index, value), wanted in zip(values.items(), expected, strict=True):
        assert_close(value, wanted, f"result {index} of {args} {kwargs}")


@pytest.mark.parametrize("name", ops.__all__)
def test_an_op_matches_pytorch(name):
    ours = running_batch_norm if name == "batch_norm" else getattr(ops, name)
    theirs = SPELLED_OTHERWISE.get(name) or getattr(functional, name, None) or getattr(torch, name)
    for seed in range(CASES):
        c = Case(f"{name} {seed}")
        compare(ours, theirs, GENERATORS.get(name, activation)(c), c)


class Attending(torch.nn.MultiheadAttention):
    def forward(self, x):
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return super().forward(x, x, x, attn_mask=later)[0]


def encoders(**options):
    options |= {"dim_feedforward": 20, "dropout": 0.0}
    theirs = torch.nn.TransformerEncoderLayer(12, 3, batch_first=True, **options)
    return nn.TransformerEncoderLayer(3, **options), theirs, (7, 12)


STRIDED = {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}
ALIGNED = {"scale_factor": 2, "mode": "bilinear", "align_corners": True}
LAYERS = [
    (nn.Linear(5), torch.nn.Linear(4, 5), (3, 4)),
    (nn.Conv2d(6, 3, padding=1), torch.nn.Conv2d(4, 6, 3, padding=1), (4, 5, 7)),
    (nn.ConvTranspose2d(6, 3, **STRIDED), torch.nn.ConvTranspose2d(4, 6, 3, **STRIDED), (4, 5, 7)),
    (nn.Upsample(**ALIGNED), torch.nn.Upsample(**ALIGNED), (4, 5, 7)),
    (nn.BatchNorm2d(), torch.nn.BatchNorm2d(4), (4, 5, 7)),
    (nn.BatchNorm1d(), torch.nn.BatchNorm1d(4), (4,)),
    (nn.LayerNorm(), torch.nn.LayerNorm(7), (5, 7)),
    (nn.GroupNorm(2), torch.nn.GroupNorm(2, 4), (4, 5, 7)),
    (nn.SelfAttention(3, is_causal=True), Attending(12, 3, batch_first=True), (7, 12)),
    encoders(),
    encoders(norm_first=True, activation="gelu"),
]


@pytest.mark.parametrize(("ours", "theirs", "shape"), LAYERS, ids=[repr(row[0]) for row in LAYERS])
def test_a_layer_trains_as_pytorch_s_does_from_its_state_dict(ours, theirs, shape):
    c = Case(0)
    model, x = purine.Model(ours, shape, nn.MSELoss()), torch.tensor(c.floats(6, *shape))
    target = torch.tensor(c.floats(*theirs(x).shape))
    model.load_state_dict(theirs.state_dict())
    if list(theirs.parameters()):
        model.fit((x, target), steps=2, optimizer=optim.SGD(0.5), verbose=False)
        for _ in range(2):
            theirs.zero_grad()
            functional.mse_loss(theirs(x), target).backward()
            torch.optim.SGD(theirs.parameters(), 0.5).step()
    for name, value in model.state_dict().items():
        assert_close(value, theirs.state_dict()[name], name)
    assert_close(model.predict(x), theirs.eval()(x), "the output")
