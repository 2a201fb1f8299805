"""The lower level: a graph wired by hand, and the steps compiled from it."""

from __future__ import annotations

import json
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from . import _background, _purine, job
from ._arrays import Array, ArrayLike, dense, dense_by_name, view
from .blob import Blob
from .distributions import Distribution
from .hardware import GpuOptions

T = TypeVar("T")

# A step that is known to be this quick runs on the caller's thread, which saves two wake-ups.
_QUICK_SECONDS = 0.1


@dataclass(frozen=True)
class _Site:
    """Where new nodes go."""

    path: str = ""
    place: str = "cpu:0"
    # Whether a layer is being applied again, so that its parameters exist already.
    shared: bool = False
    # What the enclosing layer calls its parts, by their identity.
    names: Mapping[int, str] = field(default_factory=dict)

    def within(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path and name else self.path or name


class Graph:
    """A graph under construction, with the values of its parameters and state.

    `seed` decides starting values and random ops. `threads` is by default one for each core. In a
    job, every rank wires the same graph and runs the same steps. Each op runs on the one place that
    it was wired `on`, unless its step is compiled with `replicate=True`. With `distributed=False`
    the graph is this process's own.
    """

    def __init__(
        self,
        *,
        seed: int = 0,
        threads: int | None = None,
        dtype: str | None = None,
        gpu_options: GpuOptions | None = None,
        distributed: bool = True,
    ) -> None:
        self._distributed = distributed
        self._collective = distributed and job._job().size > 1
        self._native = _purine.Graph(
            seed, threads, job._job() if self._collective else None, gpu_options, dtype
        )
        if notice := self._native.dtype_notice():
            warnings.warn(notice, stacklevel=2)
        self._site = _Site()
        self._numbers: Counter[str] = Counter()
        self._parameters: dict[str, Blob] = {}
        self._truth_inputs: set[str] = set()
        # Each layer that has been applied, with its path, by its identity.
        self._layers: dict[int, tuple[object, str]] = {}

    def input(self, name: str, shape: Sequence[int | str], dtype: DTypeLike = "float32") -> Blob:
        """Adds a blob that is fed in each step. A text in its shape is a size that may vary:
        `"batch"`, any other name such as `"length"`, or a formula such as `"2*length"`.

        `dtype` is float32, int64 or bool.
        """
        blob = self._blob(self._native.input, name, shape, np.dtype(dtype).name)
        if blob.dtype == "bool":
            self._truth_inputs.add(name)
        return blob

    def parameter(
        self, name: str, value: ArrayLike | Distribution, shape: Sequence[int] | None = None
    ) -> Blob:
        """Adds a float32 weight for optimisers to change. Its name follows the current layer's.

        It starts as an array, or as a number or a distribution that fills `shape`.
        """
        blob = self._blob(self._native.parameter, name, *_start(name, value, shape, "float32"))
        return self._parameters.setdefault(self._site.within(name), blob)

    def state(
        self,
        name: str,
        value: ArrayLike | Distribution,
        shape: Sequence[int] | None = None,
        dtype: DTypeLike = "float32",
    ) -> Blob:
        """Adds a value that is kept between steps, and changed only by a step's `updates`."""
        kind = np.dtype(dtype).name
        dims, start = _start(name, value, shape, kind)
        return self._blob(self._native.state, name, dims, kind, start)

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Blob:
        """Adds fixed values. An op that is given an array or a number calls this itself."""
        array = view(value, "a constant")
        kinds = {"b": "bool", "i": "int64", "u": "int64"}
        kind = kinds.get(array.dtype.kind, "float32") if dtype is None else np.dtype(dtype).name
        if array.ndim == 0 and kind == "float32":
            return self.full((), float(dense(value, "a constant")))
        _, values = _start("a constant", array, None, kind)
        return self._blob(self._native.constant, values)

    def arange(self, end: int | str) -> Blob:
        """Adds 0, 1 and so on up to `end`, which is left out, as int64."""
        return self._blob(self._native.arange, end)

    def size_value(self, size: int | str, dtype: DTypeLike = "int64") -> Blob:
        """Adds a size as a single number. An op that is given a `Size` calls this itself."""
        return self._blob(self._native.size_value, size, np.dtype(dtype).name)

    def full(self, shape: Sequence[int | str], value: float) -> Blob:
        """Adds a float32 blob whose elements are all `value`."""
        return self._blob(self._native.full, shape, value)

    def random(self, shape: Sequence[int | str], distribution: Distribution) -> Blob:
        """Adds a float32 blob that is drawn anew in each step."""
        if not isinstance(distribution, Distribution):
            raise TypeError(f"{distribution!r} is not a Normal, a Uniform or a Bernoulli")
        return self._blob(self._native.random, shape, json.dumps(distribution._rule()))

    def apply(self, name: str, *inputs: Blob, **attributes: Any) -> list[Blob]:
        """Wires any op by the name and the attributes that it has in files, and gives its outputs.

        An op that is added to Purine can be used this way at once, with its gradient.
        """
        natives = [self._own(blob, f"an input of `{name}`") for blob in inputs]
        outputs = self._wire(self._native.apply, name, natives, json.dumps(attributes))
        return [Blob(self, output) for output in outputs]

    def parameters(self) -> dict[str, Blob]:
        """Every parameter so far, by name, in the order that they were added."""
        known = self._parameters
        return {
            name: known.setdefault(name, Blob(self, native))
            for name, native in self._native.parameters()
        }

    @contextmanager
    def on(self, place: str) -> Iterator[None]:
        """Puts what is wired inside on `[RANK/]cpu:N` or `[RANK/]gpu:N`. Copies add themselves."""
        with self._at(place=place):
            self._wire(lambda: None)
            yield

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Puts a name before those of the parameters that are added inside, and before errors."""
        with self._at(path=self._site.within(name)):
            yield

    def gradients(self, loss: Blob, targets: Iterable[Blob]) -> list[Blob]:
        """Wires the gradient of a scalar with respect to each of `targets`."""
        if isinstance(targets, Blob):
            raise TypeError("the targets must be a list of blobs")
        natives = [self._own(target, "a target") for target in targets]
        grads = self._native.gradients(self._own(loss, "the loss"), natives)
        return [Blob(self, grad) for grad in grads]

    def compile(
        self,
        outputs: Mapping[str, Blob],
        updates: Mapping[Blob, Blob] | None = None,
        *,
        training: bool = True,
        replicate: bool = False,
    ) -> Step:
        """Makes a step that computes `outputs`, and then gives each state of `updates` its next
        value. All steps of a graph share its state.

        With `training=False` there is no dropout, batch norm uses its running statistics, and no
        state changes. `random` still draws anew in each call.

        With `replicate=True` the step is data-parallel. Each rank of the job feeds samples of its
        own, and the step does what one process would with those of all ranks, in their order. An
        output with a batch dimension has this rank's samples, and any other is that of the whole
        batch. State that may differ between the ranks, as at the start, becomes rank 0's.
        """
        if replicate and not self._distributed:
            raise ValueError("a graph with distributed=False cannot be replicated")
        pairs = [
            (self._own(state, "an updated state"), self._own(value, "a next value"))
            for state, value in dict(updates or {}).items()
        ]
        if pairs and not training:
            raise ValueError("a step with training=False cannot have updates")
        named = self._named(outputs)
        native = _background.call(self._native.compile, named, pairs, training, replicate)
        return Step(self, native, outputs)

    def state_dict(self) -> dict[str, Array]:
        """A copy of every parameter and state. In a job, all ranks call this together."""
        return _background.call(self._native.state_dict)

    def load_state_dict(self, values: Mapping[str, ArrayLike]) -> None:
        """Sets some parameters or states. On an error, none has changed."""
        _background.call(self._native.load_state_dict, dense_by_name(values, "the value of"))

    def save(self, path: str | os.PathLike[str], outputs: Mapping[str, Blob]) -> None:
        """Writes what `outputs` need, with the current values, for `purine-run` or `Model.load`.

        Outputs and inputs have the roles that `Model.from_graph` describes. In a job, all ranks
        call this together, and rank 0 writes the file.
        """
        _background.call(self._native.save, path, self._named(outputs))

    @contextmanager
    def _at(self, **changes: Any) -> Iterator[None]:
        outer, self._site = self._site, replace(self._site, **changes)
        try:
            yield
        finally:
            self._site = outer

    def _wire(self, wire: Callable[..., T], *arguments: Any) -> T:
        site = self._site
        return self._native.at(site.path, site.place, site.shared, wire, *arguments)

    def _blob(self, wire: Callable[..., _purine.Blob], *arguments: Any) -> Blob:
        return Blob(self, self._wire(wire, *arguments))

    def _numbered(self, stem: str) -> str:
        self._numbers[self._site.within(stem)] += 1
        return f"{stem}{self._numbers[self._site.within(stem)]}"

    def _own(self, blob: Blob, what: str) -> _purine.Blob:
        if not isinstance(blob, Blob):
            raise TypeError(f"{what} must be a Blob, not {type(blob).__name__}")
        if blob.graph is not self:
            raise ValueError(f"{what} belongs to another graph")
        return blob._native

    def _named(self, outputs: Mapping[str, Blob]) -> list[tuple[str, _purine.Blob]]:
        if not isinstance(outputs, Mapping):
            raise TypeError('the outputs must be a dictionary of blobs, such as {"loss": loss}')
        return [(name, self._own(blob, f"output `{name}`")) for name, blob in outputs.items()]


def _start(
    name: str, value: ArrayLike | Distribution, shape: Sequence[int] | None, dtype: str
) -> tuple[Sequence[int], str | Array]:
    """The shape of a state, and its first value as an array or as a rule."""
    if isinstance(value, Distribution):
        if shape is None:
            raise TypeError(f"`{name}` is drawn from a distribution, so it needs a shape")
        return shape, json.dumps(value._rule())
    if shape is None and isinstance(value, tuple) and all(type(n) is int for n in value):
        example = f"purine.Normal(std=0.01), shape={value}"
        raise TypeError(f"`{name}` needs a value before its shape, such as {example}")
    given = dense(value, f"the value of `{name}`")
    if np.isnan(given).any():
        raise ValueError(f"the value of `{name}` holds NaN")
    if dtype not in ("float32", "int64", "bool"):
        raise ValueError(f"`{name}` can hold float32, int64 or bool, not {dtype}")
    array = given.astype(dtype)
    if dtype != "float32" and (array != given).any():
        raise ValueError(f"the value of `{name}` does not fit in {dtype}")
    if shape is not None and array.ndim == 0 and np.isfinite(array):
        return shape, json.dumps({"constant": float(array)})
    return array.shape if shape is None else shape, array.view("u1") if dtype == "bool" else array


class Step:
    """A compiled step, from `Graph.compile`. It takes any batch size, and any named sizes."""

    def __init__(self, graph: Graph, native: _purine.Step, outputs: Mapping[str, Blob]) -> None:
        self._graph, self._native = graph, native
        self._dtypes = {name: blob.dtype for name, blob in outputs.items()}
        # The most values that it has been fed and has still been quick.
        self._quick_size = -1

    def __call__(
        self, inputs: Mapping[str, ArrayLike] | None = None, /, **more: ArrayLike
    ) -> dict[str, Any]:
        """Runs the step on inputs given by name, and returns its outputs as arrays.

        In a job, every rank calls this and feeds the inputs that live on it. An output that lives
        on another rank is `None`. To a replicated step, each rank feeds its own samples.
        """
        feeds = dense_by_name({} if inputs is None else inputs, "input")
        feeds |= dense_by_name(more, "input")
        for name in self._graph._truth_inputs & feeds.keys():
            if not np.isin(feeds[name], (0, 1)).all():
                raise ValueError(f"input `{name}` is bool, so it cannot hold other numbers")
        size, start = sum(array.size for array in feeds.values()), time.perf_counter()
        if size <= self._quick_size and not self._graph._collective:
            found = self._native.run(feeds)
        else:
            found = _background.call(self._native.run, feeds)
        quick = time.perf_counter() - start < _QUICK_SECONDS
        self._quick_size = max(size, self._quick_size) if quick else -1
        return {
            name: found[name].astype(dtype, copy=False) if name in found else None
            for name, dtype in self._dtypes.items()
        }
