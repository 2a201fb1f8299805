"""Packs all that `gpu_check.py` needs into one archive, for a GPU machine with no Rust or network.

Packing needs NumPy. That machine needs an NVIDIA driver, and a Python with PyTorch, whose wheels
bring the libraries.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from provision import HERE, ROOT, cargo

LIMIT = 40_000_000
EXTENSION = "_purine.abi3.so"
SCRIPTS = [
    "catalog.py",
    "gpu_catalog.py",
    "gpu_check.py",
    "gpu_kernels.py",
    "gpu_memory.py",
    "gpu_purine.py",
    "gpu_runner.py",
    "gpu_timing.py",
    "gpu_verdicts.py",
    "torch_gpu.py",
    "torch_gpu_networks.py",
    "torch_networks.py",
]
TESTS = {
    "op-tests": ROOT / "runtime/compile/tests/compiler",
    "primitive-tests": ROOT / "ops/cuda/tests/primitives",
    "training-tests": ROOT / "runtime/tests/api",
}


def built(sources: Path, *command: str) -> Path:
    """Runs Cargo, and gives the program or the library that it built from a folder."""
    lines = cargo(*command, "--workspace", "--message-format=json-render-diagnostics")
    messages = [json.loads(line) for line in lines.splitlines() if line.startswith("{")]
    artifacts = [message for message in messages if message["reason"] == "compiler-artifact"]
    found = next(item for item in artifacts if Path(item["target"]["src_path"]).parent == sources)
    return Path(found["executable"] or found["filenames"][0])


def write_graphs(extension: Path, folder: Path) -> None:
    """Writes the networks with the very build that will read them."""
    with tempfile.TemporaryDirectory() as site:
        package = Path(site, "purine")
        shutil.copytree(ROOT / "python/purine", package, ignore=shutil.ignore_patterns(EXTENSION))
        (package / EXTENSION).symlink_to(extension)
        command = [sys.executable, str(HERE / "gpu_networks.py"), str(folder)]
        subprocess.run(command, env={**os.environ, "PYTHONPATH": site}, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "target/gpu-bundle.tar.xz")
    parser.add_argument("--profile", default="release", help="of the build that is timed")
    options = parser.parse_args()
    extension = built(ROOT / "python/src", "build", "--lib", f"--profile={options.profile}")
    programs = {EXTENSION: extension}
    for name, sources in TESTS.items():
        programs[name] = built(sources, "test", "--no-run", f"--test={sources.name}")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, program in programs.items():
            subprocess.run(["strip", shutil.copy(program, Path(folder, name))], check=True)
        for name in SCRIPTS:
            shutil.copy(HERE / name, folder)
        write_graphs(Path(folder, EXTENSION), Path(folder, "graphs"))
        os.chmod(folder, 0o755)
        with tarfile.open(options.output, "w:xz", preset=3) as archive:
            archive.add(folder, "gpu-bundle")
    size = options.output.stat().st_size
    if size > LIMIT:
        sys.exit(f"{options.output} has {size} bytes, which is over {LIMIT}")
    print(f"{options.output} has {size / 1e6:.1f} MB. On the GPU machine, run:")
    print(f"    python3 -m tarfile -e {options.output.name}")
    print("    python3 gpu-bundle/gpu_check.py --out results")


if __name__ == "__main__":
    main()
