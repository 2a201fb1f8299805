"""Turns the events of a run into progress, callbacks and a history."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _purine
from ._background import Task
from ._progress import Progress, note
from ._sigterm import Sigterm
from ._stream import Stream
from .callbacks import Callback, History, ReduceLROnPlateau
from .data import Data
from .optim import Optimizer

if TYPE_CHECKING:
    from .model import Model


def logs_of(scores: Sequence[tuple[str, float | str]]) -> dict[str, float]:
    """JSON has words for the numbers that are not finite."""
    return {name: float(value) for name, value in scores}


class Run:
    def __init__(
        self,
        model: Model,
        callbacks: Sequence[Callback],
        stream: Stream | None,
        verbose: bool,
        saves: bool,
    ) -> None:
        for callback in callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"a callback must be a purine.Callback, not {callback!r}")
            callback.model = model
        self.task = Task[str](saves)
        self._saves = saves
        self._sigterm = Sigterm(self.task.cancel)
        # While the run rests between epochs, a handle to the model that callbacks may use.
        self.lent: _purine.Model | None = None
        self._callbacks, self._stream, self._verbose = callbacks, stream, verbose
        self._every_step = any(
            getattr(each.on_step_end, "__func__", None) is not Callback.on_step_end
            for each in callbacks
        )
        plateaus = [each._native for each in callbacks if isinstance(each, ReduceLROnPlateau)]
        if len(plateaus) > 1:
            raise ValueError("a run takes one ReduceLROnPlateau")
        self._plateau = plateaus[0] if plateaus else None
        # Each step of a run whose rate can be set is fed it, which only callbacks have a use for.
        self.rate = _purine.LearningRate() if callbacks else None
        self.metrics: list[_purine.Metric] = []
        self._history = History()
        self._progress: Progress | None = None

    def set_rate(self, rate: float) -> None:
        if self.rate is None:
            raise RuntimeError("only a run that has callbacks can be given another rate")
        self.rate.set(rate)

    def perform(self, model: _purine.Model, data: Data, options: dict[str, Any]) -> History:
        optimizer: Optimizer | None = options["optimizer"]
        self.metrics = options["metrics"]
        options = options | {
            "optimizer": optimizer and optimizer._native,
            "every_step": self._every_step,
            "has_callbacks": bool(self._callbacks),
            "rate": self.rate,
            "plateau": self._plateau,
        }
        validation, stream = data.validation._native if data.validation else None, self._stream

        def train() -> str:
            try:
                return model.fit(
                    data.train._native, validation, options, self.task.cancel, self._hear
                )
            except Exception:
                if stream and stream.failure:
                    raise stream.failure from None
                raise
            finally:
                if stream:
                    stream.close()

        try:
            with self._sigterm, optimizer._in(self) if optimizer else contextlib.nullcontext():
                summary = self.task.run(train)
        finally:
            if self._progress:
                self._progress.clear()
        vars(self._history).update(json.loads(summary))
        return self._history

    def _hear(self, kind: str, facts: str, model: _purine.Model | None) -> None:
        if kind == "started" and self._stream:
            wanted = "step", "last_step", "batch", "earlier_epochs"
            self._stream.start(*map(json.loads(facts).get, wanted))
        wait = self._every_step if kind == "step" else bool(self._callbacks)
        self.task.ask(lambda: self._handle(kind, json.loads(facts), model), wait)

    def _handle(self, kind: str, facts: dict[str, Any], model: _purine.Model | None) -> None:
        progress, step = self._progress, facts.get("step", 0)
        if kind == "started":
            if self._saves:
                self._sigterm.defer()
            self._progress = Progress(step, facts["last_step"]) if self._verbose else None
            self.tell("on_train_begin")
        elif kind == "step":
            logs = logs_of(facts["scores"])
            if progress:
                progress.step(step, facts["epoch"], facts["seen"], logs["loss"])
            self.tell("on_step_end", step, logs)
        elif kind == "epoch":
            logs = logs_of(facts["scores"])
            if progress:
                progress.epoch(facts["epoch"], facts["seconds"], logs)
            self.lent = model
            self.tell("on_epoch_end", facts["epoch"], logs)
            self.lent = None
            for name, value in logs.items():
                self._history.setdefault(name, []).append(value)
        elif kind == "checkpoint":
            self.tell("on_checkpoint", step, Path(facts["path"]))
        elif self._verbose or kind == "warning":
            if progress:
                progress.clear()
            note(facts["text"])

    def tell(self, method: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, method)(*arguments)
