"""The upper level: a network with its weights, which trains, measures and predicts."""

from __future__ import annotations

import contextlib
import json
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import DTypeLike

from . import _background, _batches, _columns, _purine, _tables, _wiring, job
from ._arrays import Array, ArrayLike, dense_by_name
from ._progress import note
from ._run import Run, logs_of
from ._stream import stream_or_read
from ._wiring import Loss, SampleShape
from .blob import Blob
from .callbacks import Callback, History
from .data import Data, Dataset
from .graph import Graph
from .hardware import Devices, GpuOptions, device_names
from .job import Parallel
from .metrics import MetricsLike, _natives
from .optim import Optimizer


class Indexed(Protocol):
    """Samples that are read by position, as those of PyTorch's `Dataset` are."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


Path: TypeAlias = str | os.PathLike[str]
DataLike: TypeAlias = ArrayLike | Path | Data | Dataset | Indexed | Iterable[Any]
Targets: TypeAlias = ArrayLike | Mapping[str, ArrayLike]


class Unmatched(NamedTuple):
    """The names that `load_state_dict` was not given, and those that the network does not have."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Model:
    """A network that can be trained, measured, asked and saved.

    `net` is a layer or any function of a blob, and `input_shape` is that of one sample. The loss is
    cross entropy unless given: one of `nn`'s, or a function of the output and the target. Targets
    are class numbers for cross entropy, and otherwise floats of the output's shape, unless
    `target_shape`, which is for one sample, or `target_dtype` says otherwise. `input_dtype` is
    int64 for tokens. For `devices` and `threads`, see `configure`.

    A text in a shape, such as `"length"`, is a size that may vary. For several inputs,
    `input_shape` is a dictionary, and they reach `net` as keywords. An input named `mask`,
    `attention_mask` or `NAME_mask` marks padding with zeros, and is made if the data lacks it.
    `net` may return a dictionary of outputs, each with a target of its name. The losses, their
    `loss_weights`, and the shapes and types may then be dictionaries too.

    Without an `input_shape`, the network is wired at the first `fit`, for that data. Inputs that
    are named after a table's columns take those, and one other input takes the rest.

    Under a launcher, all ranks call `fit` and `evaluate` together. All else is a rank's own.
    """

    # Gives the network that suits the first training data, if that is still open.
    _rewire: Callable[[Data], _purine.Model | None] | None

    def __init__(
        self,
        net: Callable[..., Any],
        input_shape: SampleShape | Mapping[str, SampleShape] | None = None,
        loss: Loss | Mapping[str, Loss] | None = None,
        *,
        loss_weights: Mapping[str, float] | None = None,
        input_dtype: DTypeLike | Mapping[str, DTypeLike] = "float32",
        target_shape: SampleShape | Mapping[str, SampleShape] | None = None,
        target_dtype: DTypeLike | Mapping[str, DTypeLike] | None = None,
        seed: int = 0,
        devices: Devices | None = None,
        threads: int | None = None,
    ) -> None:
        def wire(shape: SampleShape | Mapping[str, SampleShape]) -> _purine.Model:
            graph = Graph(seed=seed, distributed=False)
            inputs, outputs = _wiring.network(graph, net, shape, input_dtype)
            total, targets = _wiring.loss(
                inputs, outputs, loss, loss_weights, target_shape, target_dtype
            )
            named = graph._named({**outputs, "loss": total})
            native = _purine.Model.from_graph(graph._native, named, targets)
            for alias, name in _wiring.aliases(graph).items():
                native.alias(alias, name)
            return native

        if input_shape is not None:
            self._adopt(wire(input_shape), devices, threads)
            return
        # Until there is data, any network can hold the settings.
        self._adopt(_purine.Model.zoo("mlp", [1], 1, None)[0], devices, threads)
        self._rewire = lambda found: wire(_tables.input_shape(found.train))
        self._is_wired = False

    def _adopt(self, native: _purine.Model, devices: Devices | None, threads: int | None) -> Model:
        self._native, self._in_zoo, self._ranks = native, False, 1
        self._ports = _columns.Ports(native)
        self._run: Run | None = None
        self._rewire = None
        self._is_wired = True
        self._predictors: dict[tuple[int | None, str | None], _purine.Predictor] = {}
        return self.configure(devices=devices, threads=threads, distributed=True)

    @classmethod
    def zoo(
        cls,
        name: str,
        input_shape: Sequence[int] | None = None,
        classes: int | None = None,
        *,
        loss: str | None = None,
        weights: Path | None = None,
        devices: Devices | None = None,
        threads: int | None = None,
    ) -> Model:
        """A network of the zoo with its recipe, by default in the sizes that it was designed for.

        With `weights`, it starts from that file, except for a classifier with another number of
        classes. For published weights it also gets their normalisation and a fine-tuning rate.

        Without an `input_shape` or `weights`, a first `fit` on a table gives it that table's sizes
        and a recipe for it. `loss` may then be `"mse"`, `"mae"`, `"huber"` or `"cross-entropy"`.
        """
        is_open = input_shape is None and weights is None
        if loss is not None and not is_open:
            raise ValueError("with loss=, the sizes come from the data: give no shape or weights")
        native, fresh = _background.call(_purine.Model.zoo, name, input_shape, classes, weights)
        model = cls.__new__(cls)._adopt(native, devices, threads)
        model._in_zoo = True
        if is_open:
            designed = model.input_shape
            model._rewire = lambda found: _tables.zoo_network(name, designed, found, classes, loss)
        _note_fresh(fresh)
        return model

    @classmethod
    def from_graph(
        cls,
        graph: Graph,
        outputs: Mapping[str, Blob],
        *,
        targets: Sequence[str] | None = None,
        devices: Devices | None = None,
    ) -> Model:
        """The part of a graph that `outputs` need. The two share their parameters.

        The output named `loss` is minimised, and `output`, or else the first other, is predicted.
        The inputs `x` and `y`, or else the first two, take the samples and the targets. Of more
        inputs, those that only the loss reads are targets. `targets` names them instead, and then
        every output but `loss` is predicted, unless one is named `output`.
        """
        names = [targets] if isinstance(targets, str) else targets
        native = _purine.Model.from_graph(graph._native, graph._named(outputs), names)
        return cls.__new__(cls)._adopt(native, devices, None)

    @classmethod
    def load(
        cls,
        path: Path,
        *,
        classes: int | None = None,
        input_shape: Sequence[int] | None = None,
        loss: str | None = None,
        devices: Devices | None = None,
        threads: int | None = None,
    ) -> Model:
        """Reads a graph file, the model in a checkpoint, or an ONNX file named `*.onnx`.

        With `classes`, a classifier for another number gets a new last layer. For an ONNX file,
        `input_shape` fixes the sizes of a sample that vary, and `loss` is `"cross_entropy"`, which
        is the default for scores of classes, `"mse"`, `"mae"` or `"huber"`.
        """
        _check_counts(1, classes=classes)
        native, notes = _background.call(_purine.Model.load, path, input_shape, loss)
        for text in notes:
            note(text)
        if classes is not None:
            _note_fresh(_background.call(native.replace_classifier, classes))
        return cls.__new__(cls)._adopt(native, devices, threads)

    def configure(
        self,
        *,
        devices: Devices | None = None,
        threads: int | None = None,
        dtype: str | None = None,
        gpu_options: GpuOptions | None = None,
        parallel: Parallel | None = None,
        distributed: bool | None = None,
    ) -> Model:
        """Changes where the model runs, and returns it. What is not given stays.

        Each batch is divided among `devices`: `"gpu:0"`, `["cpu:0", "cpu:1"]`, or `"gpu"` for this
        rank's share of its machine's. `threads` is by default its share of the cores. With
        `distributed=False`, this rank trains and measures alone. `dtype` is what activations are
        kept in: `"f32"`, `"bf16"`, or on GPUs `"f16"`. A CPU without it warns, and uses `"f32"`.
        """
        native, names = self._changing(), None if devices is None else device_names(devices)
        if distributed is not None:
            self._ranks = job._job().size if distributed else 1
            native.set_job(job._job() if distributed else None)
        native.configure(threads, names, gpu_options)
        if parallel:
            native.set_parallel(parallel)
        if dtype is not None and (notice := native.set_dtype(dtype)):
            warnings.warn(notice, stacklevel=2)
        return self

    def fit(
        self,
        data: DataLike,
        y: Targets | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        optimizer: Optimizer | None = None,
        validation_data: DataLike | None = None,
        validation_split: float | None = None,
        steps_per_epoch: int | None = None,
        callbacks: Sequence[Callback] = (),
        shuffle: bool | None = None,
        seed: int | None = None,
        mirror: bool | None = None,
        crop_padding: int | None = None,
        min_crop_area: float | None = None,
        max_scale: float | None = None,
        max_rotation: float | None = None,
        mixup: float | None = None,
        cutmix: float | None = None,
        normalize: bool | None = None,
        top_k: int | None = None,
        metrics: MetricsLike = None,
        keep_best: str | None = None,
        ema: float | None = None,
        devices: Devices | None = None,
        out: Path | None = None,
        checkpoint_every: int | None = None,
        resume: bool = False,
        overwrite: bool = False,
        norms_every: int | None = None,
        trace: Path | None = None,
        verbose: bool = True,
    ) -> History:
        """Trains until the first of `epochs` and `steps` is reached, and measures after each epoch.

        What is not given comes from the model's `recipe`. Each call is a run of its own, with fresh
        optimiser state, unless it resumes one. Without a `seed`, its shuffles and dropout go on
        from the last run's.

        `data` is a pair of arrays, a path or URI, something from `purine.data`, or an iterable of
        pairs, each a sample or a batch. An iterable is read a few steps ahead, and an epoch is one
        pass or else `steps_per_epoch`. One that has no length needs that or `steps`, or else it is
        read into memory first, as validation data is.

        Several inputs or targets come as dictionaries or tuples, and one dictionary may hold both.
        Samples of uneven size come as lists of arrays. `sample_weight`, or a column of that name,
        weighs each sample's loss.

        `metrics` are measured after each epoch: names such as "auc", "f1", "dice" and "rmse", or
        functions as in `purine.Metric`. A dictionary gives each output its own. `keep_best` names a
        value such as "val_auc", and keeps the model of its best epoch as `best.purine` in `out`.
        `ema` is the decay of a moving average of the weights, which is validated and kept.

        A table is a pandas or Polars frame, or a path to CSV or Parquet. `y` and `sample_weight`
        may name its columns. Its numbers are standardised, unless `normalize` is false.

        `mirror`, `crop_padding`, `min_crop_area`, `max_scale` and `max_rotation` augment images,
        and the masks or pictures that go with them. `mixup` and `cutmix` blend each sample with
        another, in a proportion drawn from a Beta distribution with this alpha. `normalize`
        standardises byte images.

        `batch_size` is for each rank. `top_k` adds that accuracy. `out` is a folder for
        the model, the metrics and checkpoints, after each epoch or `checkpoint_every` steps and on
        Ctrl-C or SIGTERM; one that is occupied needs `resume` or `overwrite`. It also gets
        `report.html` and TensorBoard's events, to which `norms_every` adds the norms of the
        parameters and of their gradients. `trace` is a file for Perfetto.
        """
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise TypeError(f"the optimizer must be one such as optim.Adam(), not {optimizer!r}")
        _check_counts(1, batch_size=batch_size, steps_per_epoch=steps_per_epoch, top_k=top_k)
        _check_counts(0, epochs=epochs, steps=steps, seed=seed, crop_padding=crop_padding)
        _check_counts(1, checkpoint_every=checkpoint_every, norms_every=norms_every)
        if validation_data is not None and validation_split is not None:
            raise ValueError("give validation_data or validation_split, not both")
        if self._run:
            raise RuntimeError("the model is being trained already")
        source = data
        self.configure(devices=devices)
        found, stream, recipe = self._at_hand(source, y, True, sample_weight), None, self.recipe
        if found is None:
            self._resting()
            _refuse_weights(sample_weight)
            reader = _batches.Reader(source, self._ports, True, self._features())
            shuffles = recipe["shuffle"] if shuffle is None else shuffle
            train, stream, batch_size = stream_or_read(
                reader,
                self._native,
                self.classes,
                batch=batch_size,
                usual_batch=recipe["batch_size"],
                steps_per_epoch=steps_per_epoch,
                only_steps=None if epochs else steps,
                ranks=self._ranks,
                seed=(recipe["seed"] if seed is None else seed) if shuffles else None,
            )
            found = Data(train, None)
        elif steps_per_epoch:
            raise ValueError("steps_per_epoch is for iterables. Here an epoch is one pass")
        if sample_weight is not None and not isinstance(sample_weight, str):
            found = Data(found.train._weighted(sample_weight), found.validation)
        if validation_split is not None:
            if stream:
                raise ValueError("an iterable cannot be split: give validation_data")
            found = found.train.split(validation_split)
        if validation_data is not None:
            found = Data(found.train, self._validation(validation_data, found.train))

        if normalize is False:
            found = Data(Dataset._of(found.train._native.unstandardised()), found.validation)
        self._wire_for(found)

        options = {
            "epochs": epochs,
            "steps": steps,
            "batch_size": batch_size,
            "optimizer": optimizer,
            "seed": seed,
            "shuffle": shuffle,
            "mirror": mirror,
            "crop_padding": crop_padding,
            "min_crop_area": min_crop_area,
            "max_scale": max_scale,
            "max_rotation": max_rotation,
            "mixup": mixup,
            "cutmix": cutmix,
            "normalize": normalize,
            "top_k": top_k,
            "metrics": _natives(metrics),
            "keep_best": keep_best,
            "ema": ema,
            "out": out,
            "resume": resume,
            "overwrite": overwrite,
            "checkpoint_every": checkpoint_every,
            "norms_every": norms_every,
            "trace": trace,
        }
        shows = verbose and (self._ranks == 1 or job.rank() == 0)
        # Rank 0 may have a folder though this rank has none, and its checkpoint needs them all.
        saves = out is not None or self._ranks > 1
        run = self._run = Run(self, list(callbacks), stream, shows, saves)
        try:
            history = run.perform(self._native, found, options)
        finally:
            self._run = None
            self._predictors.clear()
        run.tell("on_train_end", history)
        return history

    def _wire_for(self, found: Data) -> None:
        if self._rewire and (native := self._rewire(found)):
            self._changing().become_like(native)
            self._ports = _columns.Ports(self._native)
        self._rewire = None
        self._is_wired = True

    def _at_hand(
        self, source: DataLike, y: Targets | None, labelled: bool, weights: object = None
    ) -> Data | None:
        classes = self.classes if labelled else ()
        found = _tables.at_hand(
            source,
            y,
            self._lent(),
            self._ports,
            labelled=labelled,
            classes=classes,
            weight_column=weights if isinstance(weights, str) else None,
        ) or _batches.at_hand(source, y, self._ports, labelled, classes)
        if found and self._in_zoo and not self._run and self._native.suit(found.train._native):
            self._predictors.clear()
        return found

    def _features(self) -> list[str]:
        found = self._lent().table_columns()
        return found[0] if found else []

    def _validation(self, source: DataLike, train: Dataset) -> Dataset:
        classes = self.classes or train.classes
        table = _tables.at_hand(
            source, None, self._native, self._ports, labelled=True, classes=classes, train=train
        )
        if found := table or _batches.at_hand(source, None, self._ports, True, classes):
            return found.validation or found.train
        features = self._features() or train._native.features
        reader = _batches.Reader(source, self._ports, True, features)
        everything = reader.dataset(reader.everything("Call evaluate from a callback"), classes)
        return everything if reader.indexed else Dataset._of(everything._native.shard())

    @property
    def stop_training(self) -> bool:
        """Set this, from a callback or another thread, to end the run after the steps begun."""
        return bool(self._run and self._run.task.cancel.cancelled)

    @stop_training.setter
    def stop_training(self, stop: bool) -> None:
        if stop and self._run:
            self._run.task.cancel.cancel()

    @property
    def lr(self) -> float:
        """The learning rate of the run that is going on, before its schedule, or else the recipe's.

        A callback can set it. After a step, the new rate counts from the second step on.
        """
        rate = self._run.rate.get() if self._run and self._run.rate else None
        return float(self.recipe["optimizer"]["lr"] if rate is None else rate)

    @lr.setter
    def lr(self, rate: float) -> None:
        if not self._run:
            raise RuntimeError("no run is going on. Give fit an optimizer with this rate")
        self._run.set_rate(rate)

    def evaluate(
        self,
        data: DataLike,
        y: Targets | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        batch_size: int | None = None,
        top_k: int | None = None,
        metrics: MetricsLike = None,
    ) -> dict[str, float]:
        """The `loss`, a classifier's `accuracy` and any `metrics`, which are as for `fit`.

        They are of the validation part, if `data` has one, and do not depend on `batch_size`.
        """
        _check_counts(1, batch_size=batch_size, top_k=top_k)
        native = self._resting()
        if found := self._at_hand(data, y, True, sample_weight):
            dataset = found.validation or found.train
            if sample_weight is not None and not isinstance(sample_weight, str):
                dataset = dataset._weighted(sample_weight)
            arguments = dataset._native, batch_size, top_k, _natives(metrics)
            return logs_of(json.loads(_background.call_cancellable(native.evaluate, *arguments)))
        _refuse_weights(sample_weight)
        evaluation = _background.call(native.begin_evaluation, batch_size, top_k, _natives(metrics))
        try:
            reader = _batches.Reader(data, self._ports, True, self._features())
            for chunk in reader.shard(self._ranks):
                part = reader.dataset(chunk, self.classes)
                _background.call_cancellable(evaluation.add, part._native)
        except Exception as error:
            with contextlib.suppress(RuntimeError):
                _background.call(evaluation.finish, _background.describe(error))
            raise
        return logs_of(json.loads(_background.call(evaluation.finish, None)))

    def predict(
        self, data: DataLike, *, batch_size: int | None = None, layer: str | None = None
    ) -> Any:
        """The network's output for each sample: logits, for a classifier.

        With `layer`, it is the activation of the layer whose parameters begin with that name.

        It is an array, or a list of them if their sizes differ. Several outputs are a dictionary.
        Of files that have two parts, it takes the first. Several threads may call this at once.
        """
        _check_counts(1, batch_size=batch_size)
        found = self._at_hand(data, None, False)
        predictor = self._predictors.get((batch_size, layer))
        if predictor is None or self._run:
            predictor = _background.call(self._resting().predictor, batch_size, layer)
            self._predictors = {(batch_size, layer): predictor}

        def answer(dataset: Dataset) -> _columns.Batch:
            return dict(_background.call_cancellable(predictor.predict, dataset._native))

        if found:
            outputs = answer(found.train)
        else:
            reader = _batches.Reader(data, self._ports, False, self._features())
            outputs = _columns.join([answer(reader.dataset(chunk)) for chunk in reader.chunks()])
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def predict_masks(self, data: DataLike) -> list[Array]:
        """The likeliest class of each pixel of each image. A file gets a mask of its own size."""
        images = self._images(data)._native
        return _background.call_cancellable(self._resting().predict_masks, images)

    def save_masks(self, data: DataLike, folder: Path) -> None:
        """Writes `predict_masks` to a new folder, as PNGs in the shades of the training masks."""
        images = self._images(data)._native
        _background.call_cancellable(self._resting().save_masks, images, folder)

    def _images(self, data: DataLike) -> Dataset:
        if found := self._at_hand(data, None, False):
            return found.train
        reader = _batches.Reader(data, self._ports, False, self._features())
        return reader.dataset(_columns.join(list(reader.chunks())))

    def run(self, inputs: Mapping[str, ArrayLike], fetch: Sequence[str] = ()) -> dict[str, Array]:
        """Runs any graph once, for inference, and gives the outputs in `fetch`, or else all."""
        names = [fetch] if isinstance(fetch, str) else list(fetch)
        return _background.call(self._resting().run, dense_by_name(inputs, "input"), names)

    def summary(self, *, train: bool = False, verbose: bool = True) -> str:
        """Prints the layers with their shapes, parameters and FLOPs, and returns that text.

        With `train`, the memory is that of a training step.
        """
        text = _Printed(_background.call(self._resting().summary, train, False))
        if verbose:
            print(text.rstrip())
        return text if verbose else str.__str__(text)

    def dot(self, *, train: bool = False) -> str:
        """The graph of ops and blobs for Graphviz, of inference or of a training step."""
        return _background.call(self._resting().summary, train, True)

    def freeze(self, *patterns: str) -> Model:
        """Makes `fit` leave these parameters or layers unchanged. `*` matches any text.

        As in PyTorch, a frozen batch norm still moves its running statistics. The model's file
        keeps what is frozen.
        """
        self._resting()
        self._changing().set_frozen(patterns, True)
        return self

    def unfreeze(self, *patterns: str) -> Model:
        """Undoes `freeze` for these parameters or layers, or else for all."""
        self._changing().set_frozen(patterns or ["*"], False)
        return self

    def state_dict(self) -> dict[str, Array]:
        """A copy of every parameter and running statistic, with PyTorch's names and layouts.

        A layer that is held under several names has its weights under each.
        """
        return _background.call(self._resting().state_dict)

    def load_state_dict(self, values: Mapping[str, ArrayLike], strict: bool = True) -> Unmatched:
        """Sets every parameter and running statistic. On an error, none has changed.

        Unless `strict` is set, those that are missing stay, and unknown names are passed over. At
        least one name must match.
        """
        given = dense_by_name(values, "the value of")
        given = {name: value for name, value in given.items() if "num_batches_tracked" not in name}
        if not strict:
            return Unmatched(*_background.call(self._resting().load_matching, given))
        _background.call(self._resting().load_state_dict, given)
        return Unmatched([], [])

    def copy_to(self, module: Any) -> None:
        """Gives a PyTorch module all of these weights, by its own strict `load_state_dict`."""
        import torch

        module.load_state_dict({name: torch.as_tensor(x) for name, x in self.state_dict().items()})

    def save(self, path: Path) -> None:
        """Writes the graph with its weights, classes and preprocessing, atomically.

        A name that ends in `.onnx` gets an ONNX file of what the model predicts.
        """
        _background.call(self._resting().save, path)

    def save_weights(self, path: Path) -> None:
        """Writes `state_dict` as safetensors, atomically."""
        _background.call(self._resting().save_weights, path)

    def load_weights(self, path: Path) -> None:
        """Starts from the weights in a file. A classifier of another size is left as it is."""
        self._resting()
        _note_fresh(_background.call(self._changing().load_weights, path))

    @property
    def input_shape(self) -> tuple[Any, ...]:
        """The shape of one sample, of the first input if there are several."""
        return self._ports.first_shape

    @property
    def inputs(self) -> dict[str, tuple[Any, ...]]:
        """The shape of one sample of each input that the network reads."""
        return dict(self._ports.inputs)

    @property
    def targets(self) -> dict[str, tuple[Any, ...]]:
        """The shape of one sample of each target."""
        return dict(self._ports.targets)

    @property
    def outputs(self) -> dict[str, tuple[Any, ...]]:
        """The shape of one sample of each output that is predicted."""
        return dict(self._ports.outputs)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """A copy of what is done to the integers of each input and target: `"pixels"` are scaled
        from 0..255 to 0..1, and others are `"unchanged"`. The first `fit` decides the rest."""
        return dict(json.loads(self._resting().preprocessing()))

    @preprocessing.setter
    def preprocessing(self, by_port: Mapping[str, Any]) -> None:
        self._changing().set_preprocessing(json.dumps(dict(by_port)))

    @property
    def columns(self) -> list[str]:
        """The columns that a table must have, if the model was trained on one."""
        self._resting()
        return self._features()

    @property
    def encoding(self) -> str | None:
        """How a table's rows become the inputs, in a line, if the model was trained on one."""
        found = self._resting().table_columns()
        return found[1] if found else None

    @property
    def recipe(self) -> dict[str, Any]:
        """A copy of the settings that `fit` uses unless told otherwise."""
        return dict(self._settings()[0])

    @property
    def classes(self) -> list[str]:
        """The names of the classes, if there are any. Training fills them in from the data."""
        return list(self._settings()[1])

    @classes.setter
    def classes(self, names: Sequence[str]) -> None:
        self._changing().set_classes(names)

    @property
    def normalization(self) -> tuple[Sequence[float], Sequence[float]] | None:
        """The mean and the deviation of each channel that byte images get, on a scale of 0 to 1."""
        found = self._settings()[2]
        return (found["mean"], found["std"]) if found else None

    @normalization.setter
    def normalization(self, value: tuple[Sequence[float], Sequence[float]] | None) -> None:
        self._changing().set_normalization(value)

    def _settings(self) -> Any:
        return json.loads(self._lent().settings())

    def _resting(self) -> _purine.Model:
        """The model, if it has its network and no step is changing its weights."""
        if not self._is_wired:
            raise RuntimeError(
                "the model has no input_shape, so it has no network until it is fitted on a table"
                " or on arrays"
            )
        return self._lent()

    def _lent(self) -> _purine.Model:
        """The model, if no step is changing its weights."""
        run = self._run
        if run and not run.lent:
            raise RuntimeError("the model is being trained: use it in on_epoch_end, or after fit")
        return run.lent if run and run.lent else self._native

    def _changing(self) -> _purine.Model:
        if self._run:
            raise RuntimeError("the model's settings cannot change while it is being trained")
        self._predictors.clear()
        return self._native

    def __getstate__(self) -> tuple[bytes, list[str]]:
        return self._resting().to_bytes(), []

    def __setstate__(self, state: tuple[bytes, list[str]]) -> None:
        # Release 0.1 kept the frozen parameters beside the file.
        self._adopt(_purine.Model.from_bytes(state[0]), None, None).freeze(*state[1])


class _Printed(str):
    """Text that a prompt or a notebook need not show again."""

    def __repr__(self) -> str:
        return ""


def _note_fresh(names: Sequence[str]) -> None:
    if names:
        note(
            f"the weights are for another number of classes, so {' and '.join(names)} start afresh"
        )


def _refuse_weights(sample_weight: ArrayLike | None) -> None:
    if sample_weight is not None:
        raise ValueError("an iterable brings its own weights: let it give (x, y, weights)")


def _check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not hasattr(count, "__index__"):
            raise TypeError(f"{name} must be a whole number, not {count!r}")
        if count is not None and not least <= operator.index(count) < 2**63:
            raise ValueError(f"{name} must be from {least} to 2**63 - 1, not {count}")


def read_weights(path: Path) -> dict[str, Array]:
    """The tensors of a safetensors file, or the weights of a graph file, by name."""
    return _background.call(_purine.read_weights, path)
