"""Generated arguments for indexing, rearranging and resizing, and PyTorch's spellings of them."""

import numpy as np
import torch
from cases import call, each
from torch.nn import functional


def any_type(c, least=1, most=4):
    x = c.x(least, most)
    return np.asarray(c.choice([x, x, x, x > 0, np.asarray(9 * x, "int64") + 2**55]))


def signed(c, bound, *shape):
    return np.asarray(c.indices(2 * bound, *shape) - bound)


def distinct(c, bound, count):
    return np.asarray(c.sample(range(bound), min(count, bound)))


def index(c):
    x, picks = any_type(c), [c.randint(1, 3) for _ in range(c.randint(0, 2))]
    indices = [
        c.maybe(signed(c, n, *c.partial(picks).shape)) for n in x.shape[: c.randint(1, x.ndim)]
    ]
    indices[-1] = signed(c, x.shape[len(indices) - 1], *picks)
    return call(x, indices)


def index_put(c):
    x = c.x(1, 4)
    if c.random() < 0.2:
        covered = c.randint(1, x.ndim)
        return call(x, [c.floats(*x.shape[:covered]) > 0], c.partial(x.shape[covered:]), c.flag())
    accumulate, last = c.flag(), c.randrange(x.ndim)
    # PyTorch does not say which of several values stays.
    own = signed(c, x.shape[last], 5) if accumulate else distinct(c, x.shape[last], 5)
    indices = [*(c.maybe(signed(c, n, len(own))) for n in x.shape[:last]), own]
    picked = x[tuple(slice(None) if each is None else each for each in indices)]
    return call(x, indices, c.partial(picked.shape), accumulate)


def gather_elements(c):
    x = any_type(c)
    dim, shape = c.dim(x), [c.randint(1, n) for n in x.shape]
    return call(x, dim, signed(c, x.shape[dim], *shape))


def gather_nd(c):
    x = any_type(c)
    shared = c.randrange(x.ndim)
    picks = [*x.shape[:shared], *c.shape(0, 1)]
    sizes = x.shape[shared : c.randint(shared + 1, x.ndim)]
    return call(x, np.stack([signed(c, n, *picks) for n in sizes], -1), shared)


def their_gather_nd(x, indices, shared):
    if shared == 0:
        return torch.ops.aten.index(x, indices.unbind(-1))
    return torch.stack(
        [their_gather_nd(*pair, shared - 1) for pair in zip(x, indices, strict=True)]
    )


def scatter(c, repeats=True):
    x = c.x(1, 3)
    dim, shape = c.dim(x), [c.choice([n, c.randint(1, n)]) for n in x.shape]
    if repeats:
        shape[dim] = c.randint(1, 6)
        positions = c.indices(x.shape[dim], *shape)
    else:
        positions = np.argsort(c.floats(*shape), dim)
    return x, dim, positions, c.floats(*shape)


def scatter_reduce(c):
    x, dim, positions, src = scatter(c)
    reduce, include_self = c.choice(["sum", "prod", "mean", "amax", "amin"]), c.flag()
    if reduce != "prod" and c.random() < 0.3:
        x, src = np.asarray(9 * x, "int64"), np.asarray(9 * src, "int64")
    elif include_self:
        x, src = c.tied(x), c.tied(src)
    return call(x, dim, positions, src, reduce, include_self=include_self)


def scatter_nd(c):
    x, reduce = c.x(2, 4), c.choice(["replace", "sum"])
    rows = distinct(c, len(x), 4) if reduce == "replace" else signed(c, len(x), 4)
    indices = np.stack([rows, signed(c, x.shape[1], len(rows))], -1)
    return call(x, indices, c.floats(len(rows), *x.shape[2:]), reduce)


def entries(c, repeats):
    x = c.x(1, 4)
    dim, shape = c.dim(x), list(x.shape)
    positions = c.indices(shape[dim], 6) if repeats else distinct(c, shape[dim], 6)
    shape[dim] = len(positions)
    return call(x, dim, positions, c.floats(*shape))


def diagonal(c):
    x = any_type(c, 2)
    first, second = c.sample(range(x.ndim), 2)
    return call(x, c.randint(1 - x.shape[first], x.shape[second] - 1), first, second)


def roll(c):
    x = any_type(c)
    dims = c.sample(range(x.ndim), c.randint(1, x.ndim))
    shifts = [c.randint(-40, 40) for _ in dims]
    return call(x, shifts, dims) if c.random() < 0.8 else call(x, shifts[0])


def resize(c):
    mode = c.choice(["nearest", "linear", "cubic", "area"])
    x, options = c.images(), {}
    if mode in ("linear", "cubic"):
        smooth = {"antialias": True, "exclude_outside": True, "cubic_coefficient": -0.5}
        options = c.choice([{}, {"coordinates": "align_corners"}, smooth])
    # PyTorch's nearest rounds in float32, and so may differ where a place lies between two entries.
    size = x.shape[3] * c.randint(1, 3) if mode == "nearest" else c.randint(2, 30)
    return call(x, 3, size, mode, **options)


def their_resize(x, dim, size, mode, coordinates=None, antialias=False, **_):
    mode = {"nearest": "nearest-exact", "linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    aligned = True if coordinates else None
    return functional.interpolate(x, (x.shape[2], size), None, mode, aligned, antialias=antialias)


def adaptive(rank):
    def generate(c):
        x = c.tied(c.floats(2, c.size(), *[c.randint(1, 9) for _ in range(rank)]))
        return call(x, [c.randint(1, 7) for _ in range(rank)])

    return generate


def window(c):
    return c.pair(1, 3), c.pair(1, 2), c.pair(0, 2), c.pair(1, 3)


def fold(c):
    x, settings = c.images(least=5), window(c)
    patches = functional.unfold(torch.tensor(x), *settings)
    return call(c.floats(*patches.shape), x.shape[2:], *settings)


def sliding_windows(c):
    x = any_type(c, 1, 3)
    dim = c.dim(x)
    return call(x, dim, c.randint(1, x.shape[dim]), c.randint(1, 3))


GENERATORS = {
    "index": index,
    "index_put": index_put,
    "index_select": lambda c: call(
        x := any_type(c), d := c.dim(x), c.indices(x.shape[d], c.size())
    ),
    "gather_elements": gather_elements,
    "gather_nd": gather_nd,
    "one_hot": lambda c: call(c.indices(n := c.size(), *c.shape(0, 2)), n),
    "scatter": lambda c: call(*scatter(c, repeats=False)),
    "scatter_add": lambda c: call(*scatter(c)),
    "scatter_reduce": scatter_reduce,
    "scatter_nd": scatter_nd,
    "index_copy": lambda c: entries(c, repeats=False),
    "index_add": lambda c: entries(c, repeats=True),
    **each("tril triu", lambda c: call(any_type(c, 2), c.randint(-5, 5))),
    "diagonal": diagonal,
    "flip": lambda c: call(x := any_type(c), c.sample(range(x.ndim), c.randint(1, x.ndim))),
    "roll": roll,
    "tile": lambda c: call(any_type(c, 0, 3), [c.randint(1, 3) for _ in range(c.randint(1, 4))]),
    "repeat_interleave": lambda c: call(x := any_type(c), c.randint(1, 3), c.dim(x)),
    "resize": resize,
    **each("adaptive_avg_pool1d adaptive_max_pool1d", adaptive(1)),
    **each(
        "adaptive_avg_pool adaptive_max_pool adaptive_avg_pool2d adaptive_max_pool2d", adaptive(2)
    ),
    **each("adaptive_avg_pool3d adaptive_max_pool3d", adaptive(3)),
    "sliding_windows": sliding_windows,
    "unfold": lambda c: call(c.images(least=5), *window(c)),
    "fold": fold,
}

SPELLED_OTHERWISE = {
    "adaptive_avg_pool": functional.adaptive_avg_pool2d,
    "adaptive_max_pool": functional.adaptive_max_pool2d,
    "gather_elements": lambda x, dim, index: x.gather(dim, index % x.shape[dim]),
    "gather_nd": their_gather_nd,
    "index": torch.ops.aten.index,
    "index_put": torch.ops.aten.index_put,
    "resize": their_resize,
    "scatter_nd": lambda x, at, new, how: x.index_put(at.unbind(-1), new, how == "sum"),
    "sliding_windows": torch.Tensor.unfold,
}
