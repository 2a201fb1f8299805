"""Builds Purine and installs the peers, each in an environment of its own, on first use."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from catalog import DECAY, IMPORTED, RATE, WORKLOADS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
CACHE = Path(os.environ.get("PURINE_CACHE", Path.home() / ".cache/purine"))
GRAPH_WRITER = "examples/benchmark_networks"

PACKAGES = {
    "torch": [
        *["torch", "numpy", "safetensors", "huggingface_hub", "torchvision", "timm"],
        *["transformers", "onnx", "onnxruntime", "scikit-learn", "pandas", "polars", "pyarrow"],
        *["onnxscript", "lmdb", "pytest"],
    ],
    "mxnet": ["mxnet==1.9.1", "numpy==1.23.5"],
    "formats": ["mxnet==1.9.1", "numpy==1.23.5", "opencv-python-headless<4.11", "lmdb", "pillow"],
}


def python(peer: str) -> Path:
    """The interpreter that has this peer."""
    home = CACHE / peer
    interpreter, stamp = home / "bin/python", home / "installed"
    wanted = " ".join(PACKAGES[peer])
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {wanted} in {home}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([interpreter, "-m", "pip", "install", "-q", *PACKAGES[peer]], check=True)
        stamp.write_text(wanted)
    return interpreter


def cargo(*arguments: str) -> str:
    """Runs Cargo in the workspace, and gives its standard output."""
    command = ["cargo", *arguments]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def saved_module(name: str, ending: str) -> Path:
    """One of torch_modules.py's in a file, so that a process without PyTorch can run it."""
    path = CACHE / "models" / f"{name}.{ending}"
    script = HERE / "torch_modules.py"
    if not path.exists() or path.stat().st_mtime < script.stat().st_mtime:
        path.parent.mkdir(parents=True, exist_ok=True)
        environment = {**os.environ, "PYTHONPATH": str(ROOT / "python")}
        command = [str(python("torch")), str(script), name, str(path)]
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
    return path


@dataclass
class Programs:
    """A purine-run, and the folder with the graph files of the networks that its zoo lacks."""

    purine_run: str
    graphs: Path

    def graph(self, network: str) -> str:
        if network in IMPORTED:
            return str(saved_module(network, "purine"))
        return network if WORKLOADS[network].in_zoo else str(self.graphs / f"{network}.purine")

    def command(self, network: str) -> list[str]:
        """purine-run with its first argument, and with the recipe that a file lacks."""
        command = [self.purine_run, self.graph(network)]
        if imported := IMPORTED.get(network):
            command += [f"--batch-size={imported.batch}", f"--optimizer={imported.optimizer}"]
            command += [f"--lr={RATE}", f"--weight-decay={DECAY}"]
        return command


def built_in(folder: Path, networks: list[str]) -> Programs:
    """The programs in a folder. Each build writes its own graph files there, if any is needed."""
    folder = folder.resolve()
    needs_graphs = any(name in WORKLOADS and not WORKLOADS[name].in_zoo for name in networks)
    for program in ["purine-run", GRAPH_WRITER] if needs_graphs else ["purine-run"]:
        if not (folder / program).is_file():
            raise SystemExit(f"There is no program {folder / program}")
    if needs_graphs:
        subprocess.run([folder / GRAPH_WRITER, folder], check=True)
    return Programs(str(folder / "purine-run"), folder)


class Build(Programs):
    """The programs of this checkout, brought up to date."""

    def __init__(self, profile: str) -> None:
        targets = ["--bin=purine", "--bin=purine-run", "--example=benchmark_networks"]
        output = cargo(
            "build",
            "-q",
            f"--profile={profile}",
            "--message-format=json-render-diagnostics",
            *targets,
        )
        messages = [json.loads(line) for line in output.splitlines()]
        programs = {m["target"]["name"]: m["executable"] for m in messages if m.get("executable")}
        super().__init__(programs["purine-run"], Path(programs["purine-run"]).parent)
        subprocess.run([programs["benchmark_networks"], self.graphs], check=True)


if __name__ == "__main__":
    print(python(sys.argv[1]))
