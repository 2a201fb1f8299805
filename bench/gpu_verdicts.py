"""The bundle's checks. Each says what it found, or raises `Failure`."""

import json
import re
import secrets
import shutil
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from gpu_catalog import NETWORKS, TINY
from gpu_runner import HERE, Failure, Runner, on_gpu, purine, training

Check = Callable[[], str]

KINDS = ["doctor", "lenet", "agreement", "learning", "nccl", "tests", "sanitizer"]
# How far the GPU's last loss may be from the CPU's, as a part of the fall in the CPU's loss.
TOLERANCES = {"f32": 0.002, "tf32": 0.02, "bf16": 0.05}
TESTS = {
    "Every op": ["op-tests", "gpu"],
    "Every primitive": ["primitive-tests"],
    "The tests of training": ["training-tests", "gpus::"],
}


def doctor(runner: Runner) -> str:
    output = runner.run(purine(["purine", "doctor"]))
    (runner.options.out / "doctor.txt").write_text(output.text(), encoding="utf-8")
    # A machine with no GPU, no cuDNN or no NCCL is sound to the doctor.
    found = []
    for subject in ("GPU 0", "cuDNN", "NCCL"):
        line = re.search(rf"^ +ok +({subject} .*)", output.checked().text(), re.MULTILINE)
        if not line:
            raise Failure(f"it found no {subject}: see doctor.txt")
        found.append(" ".join(line[1].split()))
    return "; ".join(found)


def lenet(runner: Runner, precision: str) -> str:
    # An epoch takes the emulator minutes.
    brief = ["--steps=2", "--batch-size=4", "--val-split=0.002"]
    length = brief if runner.options.rehearse else ["--epochs=10"]
    wanted = 0 if runner.options.rehearse else 0.8
    command = [*training("lenet"), *on_gpu(precision), *length]
    accuracy = runner.run(purine(command)).summary()["val_accuracy"]
    found = f"{accuracy:.1%} accuracy on the built-in sample of Fashion-MNIST"
    if accuracy < wanted:
        raise Failure(f"{found}, where {wanted:.0%} was wanted")
    return found


def agreement(runner: Runner, network: str, precision: str) -> str:
    """Trains on the CPU and on the GPU, from the same weights and on the same batch."""

    def last_loss(steps: int, *flags: str) -> float:
        data = f"--data={HERE / 'graphs' / network}.npz"
        command = [*training(network), data, "--lr=0.003", f"--epochs={steps}", *flags]
        return float(runner.run(purine(command)).summary()["loss"])

    first = last_loss(1, "--threads=1")
    expected = last_loss(8, "--threads=1")
    loss = last_loss(8, *on_gpu(precision))
    found = f"the loss fell from {first:.4f} to {loss:.4f}, and on the CPU to {expected:.4f}"
    if abs(loss - expected) >= TOLERANCES[precision] * (first - expected):
        raise Failure(found)
    return found


def two_ranks(runner: Runner, command: list[str]) -> float:
    """The last loss of a job in which each rank has the GPU of its number."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = ["env", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={port}"]
    job.append(f"PURINE_TOKEN={secrets.token_hex()}")
    ranks = [[*job, f"RANK={rank}", *purine([*command, f"--gpus={rank}"])] for rank in range(2)]
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(runner.run, ranks)
    second.checked()
    return float(first.summary()["loss"])


def nccl(runner: Runner) -> str:
    """Two ranks train over NCCL, with whole weights and with shards, as one process does."""
    if not re.search(r"^ +ok +GPU 1 ", runner.run(purine(["purine", "doctor"])).text(), re.M):
        return "skipped, since the machine has one GPU"
    command = [*training("mlp"), "--steps=20"]
    expected = runner.run(purine([*command, "--batch-size=16"])).summary()["loss"]
    command += ["--batch-size=8", "--kv-store=nccl"]
    whole, sharded = (two_ranks(runner, command + flags) for flags in ([], ["--shard"]))
    found = f"the loss is {whole:.4f}, with shards {sharded:.4f}, and on the CPU {expected:.4f}"
    if max(abs(whole - expected), abs(sharded - expected)) > TOLERANCES["f32"] * expected:
        raise Failure(found)
    return found


def learning(runner: Runner, network: str, precision: str) -> str:
    """Repeats one batch at the size that is timed, where the libraries choose other kernels."""
    steps = 8 if runner.options.rehearse else 30
    first = runner.run(purine(runner.benchmark(network, precision, 1))).summary()["loss"]
    mean = runner.run(purine(runner.benchmark(network, precision, steps))).summary()["loss"]
    found = f"the first loss is {first:.3f}, and the mean of {steps} is {mean:.3f}"
    if mean > 0.99 * first:
        raise Failure(found)
    return found


def tests(runner: Runner, command: list[str], *watcher: str) -> str:
    text = runner.run([*watcher, str(HERE / command[0]), *command[1:]]).checked().text()
    summary = text.partition("test result: ok. ")[2].split(";")[0]
    if summary in ("", "0 passed"):
        raise Failure("no test ran")
    return summary


def sanitized(runner: Runner) -> str:
    name = "compute-sanitizer"
    sanitizer = shutil.which(name) or shutil.which(f"/usr/local/cuda/bin/{name}")
    if not sanitizer or runner.options.rehearse:
        return "skipped, since it or a GPU is missing"
    flags = ["--error-exitcode=9", "--report-api-errors=no"]
    return tests(runner, TESTS["Every op"], sanitizer, *flags)


def agreements(runner: Runner, precision: str) -> Iterator[tuple[str, str, Check]]:
    for network in TINY:
        title = f"{network} in {precision} beside the CPU"
        yield "agreement", title, partial(agreement, runner, network, precision)


def checks(runner: Runner) -> Iterator[tuple[str, str, Check]]:
    """Those that may share the GPU, each with its kind and its title. The most telling lead."""
    options = runner.options
    precision = options.precisions[0]
    yield "doctor", "purine doctor", partial(doctor, runner)
    yield "lenet", f"LeNet in {precision}", partial(lenet, runner, precision)
    yield from agreements(runner, precision)
    yield "nccl", "Two ranks over NCCL", partial(nccl, runner)
    for network in options.networks:
        if network in NETWORKS:
            title = f"{network} learns in {precision}"
            yield "learning", title, partial(learning, runner, network, precision)
    for other in TOLERANCES:
        if other != precision and not options.rehearse:
            yield from agreements(runner, other)
    for title, command in TESTS.items():
        yield "tests", title, partial(tests, runner, command)
    yield "sanitizer", "Every op under compute-sanitizer", partial(sanitized, runner)


def overlap(runner: Runner, network: str, precision: str, cache: str) -> str:
    """Whether batches go up while the step before computes. It needs the GPU to itself."""
    path = runner.options.out / "trace.json"
    command = runner.benchmark(network, precision, 2 if runner.options.rehearse else 50)
    runner.run(purine([*command, f"--trace={path}"]), cache).checked()
    events = json.loads(path.read_text(encoding="utf-8"))["traceEvents"]
    uploads, kernels = (
        [(event["ts"], event["ts"] + event["dur"]) for event in events if event.get("cat") == lane]
        for lane in ("gpu:0 upload", "gpu:0 compute")
    )
    if not (uploads and kernels):
        raise Failure("it lacks a GPU's lanes")
    hidden = sum(max(0, min(b, d) - max(a, c)) for a, b in uploads for c, d in kernels)
    share = hidden / sum(b - a for a, b in uploads)
    found = f"{share:.0%} of the uploads' time lies under compute"
    # The emulator runs one thing at a time.
    if share < 0.8 and not runner.options.rehearse:
        raise Failure(found)
    return found
