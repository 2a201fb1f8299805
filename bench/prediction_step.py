"""One runtime's predictions, as prediction.py times them.

The arguments are `NETWORK,BATCH,FILE` and `purine` or `onnxruntime`.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from catalog import PREDICTORS
from numpy.typing import NDArray
from stopwatch import memory_mib, serve

import purine

Predict = Callable[[NDArray[Any]], Any]


def in_onnx_runtime(path: str, threads: int) -> Predict:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda samples: session.run(None, {name: samples})[0]


def in_purine(path: str, threads: int) -> Predict:
    model = purine.Model.load(path).configure(threads=threads)
    return lambda samples: model.predict(samples, batch_size=len(samples))


def main(task: str, runtime: str) -> None:
    idle = memory_mib("VmRSS")
    network, batch, path = task.split(",", 2)
    threads = int(os.environ["OMP_NUM_THREADS"])
    workload = PREDICTORS[network]
    shape = (int(batch), *workload.sample)
    random = np.random.default_rng(0)
    samples: NDArray[Any] = random.standard_normal(shape, dtype=np.float32)
    if workload.vocabulary:
        samples = random.integers(workload.vocabulary, size=shape)

    predict = in_onnx_runtime(path, threads)
    if runtime == "purine":
        expected = predict(samples)
        predict = in_purine(path, threads)
        error = np.linalg.norm(predict(samples) - expected) / np.linalg.norm(expected)
        if not error < 1e-4:
            raise SystemExit(f"{network}: the predictions differ by {error:.1e}")

    def run(calls: int) -> None:
        for _ in range(calls):
            predict(samples)

    serve(run, len(samples), {"idle": idle})


if __name__ == "__main__":
    main(*sys.argv[1:])
