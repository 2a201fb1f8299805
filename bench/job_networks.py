"""The two networks that are trained on two hosts, and the commands that train them."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import provision
from catalog import GPT

KEEP_MEMORY = ("MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=17179869184")
FOR_EVER = 1 << 30


@dataclass(frozen=True)
class Network:
    # `nin` or `gpt`, as torch_ranks.py calls them.
    name: str
    graph: str
    batch: int
    optimizer: str
    programs: Path

    @property
    def arguments(self) -> list[str]:
        """For purine-run and for `purine inspect` alike."""
        return [self.graph, f"--batch-size={self.batch}", f"--optimizer={self.optimizer}"]

    @property
    def purine(self) -> str:
        return str(self.programs / "purine")

    def training(self, *options: str, steps: int = FOR_EVER) -> list[str]:
        timed = ["--benchmark", "--threads=1", f"--steps={steps}", "--log-every=1"]
        return [str(self.programs / "purine-run"), *self.arguments, *timed, *options]

    def training_in_torch(self, way: str) -> list[str]:
        script = [str(provision.python("torch")), str(provision.HERE / "torch_ranks.py")]
        return ["env", *KEEP_MEMORY, *script, self.name, str(self.batch), way]

    def weight_bytes(self) -> int:
        table = subprocess.check_output([self.purine, "inspect", self.graph], text=True)
        total = next(line for line in table.splitlines() if line.startswith("total "))
        return 4 * int(total.split()[1].replace(",", ""))


def nin(programs: Path) -> Network:
    return Network("nin", "nin", 16, "sgd", programs)


def gpt(programs: Path, file: Path) -> Network:
    """Imports it from PyTorch, unless the file exists."""
    if not file.exists():
        script = [str(provision.python("torch")), str(provision.HERE / "torch_gpt.py"), str(file)]
        subprocess.run(["env", f"PYTHONPATH={provision.ROOT / 'python'}", *script], check=True)
    return Network("gpt", str(file), GPT.batch, "adamw", programs)


def find(name: str, programs: Path, gpt_file: Path) -> Network:
    return nin(programs) if name == "nin" else gpt(programs, gpt_file)
