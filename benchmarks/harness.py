"""What the benchmarks share: peers' environments, whole-process measurement, and the page's notation."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from shardwright.kernels.matmul import prefers_onednn
from shardwright.runtime.environment import ALLOCATOR, KERNEL_CACHES
from shardwright.weights import hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Llama-3-8B's proportions at a 32nd of its width.
NARROW = {
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 4008,
}
NARROW |= {"num_hidden_layers": 32, "max_position_embeddings": 65536}
# Our settings that are not our design, for a peer's environment.
EQUIPPED = ALLOCATOR | KERNEL_CACHES | ({"PEER_ONEDNN": "1"} if prefers_onednn() else {})
SETTINGS = "our allocator settings" + (" and oneDNN matmuls" if prefers_onednn() else "")
PEERS = Path(__file__).with_name("peers")


@dataclass(frozen=True)
class Bench:
    folder: Path  # for scratch files
    repeats: int
    text: Path | None
    headlines: list[list[str]] = field(default_factory=list)  # this benchmark's rows of the page's summary

    def headline(self, job: str, peer: str, above: Sequence[float], below: Sequence[float], *peaks: float) -> None:
        """Adds a row whose ratio is above 1 where we lead. `peaks` are our memory and the peer's."""
        self.headlines.append([job, peer, judged(above, below), f"{peaks[0] / peaks[1]:.2f}" if peaks else ""])


@dataclass(frozen=True)
class Run:
    seconds: float
    peak: int  # summed PSS of the whole process tree
    output: str

    @property
    def report(self) -> Any:
        return json.loads([line for line in self.output.splitlines() if line.startswith("{")][-1])


def summed_pss(pids: Iterable[int]) -> int:
    """Memory that is shared counts once."""
    total = 0
    for pid in pids:
        with suppress(OSError, IndexError):
            total += 1024 * int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0])
    return total


@contextmanager
def watched(pids: Callable[[], Iterable[int]], interval: float) -> Iterator[list[int]]:
    samples, done = [summed_pss(pids())], threading.Event()

    def watch() -> None:
        while not done.wait(interval):
            samples.append(summed_pss(pids()))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
        samples.append(summed_pss(pids()))


def run(command: Sequence[object], interval: float = 0.5, limit: float | None = None, **environment: str) -> Run:
    print("$", *command, file=sys.stderr, flush=True)
    with tempfile.TemporaryFile("w+") as errors:
        began = time.time()
        process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=errors, text=True, env=os.environ | environment
        )

        def tree() -> list[int]:
            with suppress(psutil.Error):
                return [process.pid, *(child.pid for child in psutil.Process(process.pid).children(recursive=True))]
            return []

        with watched(tree, interval) as samples:
            try:
                output = process.communicate(timeout=limit)[0]
            except subprocess.TimeoutExpired:
                for pid in tree():
                    with suppress(psutil.Error):
                        psutil.Process(pid).kill()
                process.wait()
                raise TimeoutError(f"the command was stopped after {limit:.0f} seconds") from None
            seconds = time.time() - began
        if process.returncode:
            errors.seek(0)
            raise RuntimeError(f"the command failed:\n{output[-6000:]}\n{errors.read()[-20000:]}")
    return Run(seconds, max(samples), output)


def equipped(command: Sequence[object], interval: float = 60, **environment: str) -> Run:
    return run(command, interval, None, OMP_NUM_THREADS="1", **EQUIPPED, **environment)


def in_turns(bench: Bench, *commands: Sequence[object], interval: float = 60) -> list[list[Run]]:
    """The runs of each command, with one thread a rank and an empty cache. Every other turn goes backwards."""
    runs: list[list[Run]] = [[] for _ in commands]
    for turn in range(bench.repeats):
        for index in sorted(range(len(commands)), reverse=bool(turn % 2)):
            with tempfile.TemporaryDirectory(dir=bench.folder) as cache:
                runs[index].append(equipped(commands[index], interval, SHARDWRIGHT_CACHE=cache))
    return runs


def peak_of(runs: Iterable[Run]) -> int:
    """The most memory that a rank reported in any of them."""
    return max(run.report["peak_memory_bytes"] for run in runs)


def ours(*arguments: object) -> list[object]:
    return [sys.executable, "-m", "shardwright", *arguments, "--json"]


def torchrun(ranks: int, *script: object, python: object = sys.executable) -> list[object]:
    return [
        python,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        *script,
    ]


def peer_python(package: str, *others: str) -> tuple[Path, str]:
    """The Python of a peer's own environment, which has our release of torch, and the peer's version."""
    folder = Path(f".venv-{package}").absolute()
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        pinned = f"torch=={version('torch').partition('+')[0]}"
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in ([pinned], [pinned, package, *others]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (folder / "installed").touch()
    return python, version_in(python, package)


def version_in(python: Path, package: str) -> str:
    asking = f"from importlib.metadata import version; print(version({package!r}))"
    return subprocess.check_output([python, "-c", asking], text=True).strip()


def our_training(
    model: object, layout: str, length: int, steps: int, *more: object, dtype: str = "float32"
) -> list[object]:
    return ours(
        "train",
        model,
        "--data",
        "random",
        "--dtype",
        dtype,
        "--layout",
        layout,
        "--length",
        length,
        "--steps",
        steps,
        *more,
    )


def peer_training(way: str, model: object, length: int, steps: int, *more: object, ranks: int = 2) -> list[object]:
    python = deepspeed()[0] if way in ("zero3", "ulysses", "ringmaster") else sys.executable
    return torchrun(ranks, PEERS / "train.py", way, model, "--length", length, "--steps", steps, *more, python=python)


@cache
def deepspeed() -> tuple[Path, str]:
    python, found = peer_python("deepspeed", "transformers", "accelerate", "ninja", "setuptools", "axolotl-ringmaster")
    os.environ["PATH"] += f"{os.pathsep}{python.parent}"  # it builds its collectives with ninja
    return python, f"DeepSpeed {found}"


def downloaded(name: str) -> str:
    source = hub.locate(name)
    source.weight_files()
    return str(source.folder)


def random_model(folder: Path, dtype: torch.dtype = torch.float32, **sizes: Any) -> int:
    """Saves a Llama with random weights, and returns their size."""
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes)).to(dtype)
    noise = (torch.randn(max(p.numel() for p in model.parameters())) * 0.02).to(dtype)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.copy_(noise[: parameter.numel()].view_as(parameter))
    model.save_pretrained(folder)
    return sum(p.nbytes for p in model.parameters())


def spread(values: Sequence[float], form: str = ".3g") -> str:
    middle = format(statistics.median(values), form)
    return middle if len(values) == 1 else f"{middle} ({min(values):{form}} to {max(values):{form}})"


def ratios(above: Sequence[float], below: Sequence[float]) -> str:
    """Turn by turn, so that a slow spell of the machine cancels."""
    return spread([a / b for a, b in zip(above, below, strict=True)], ".2f")


def judged(above: Sequence[float], below: Sequence[float]) -> str:
    """The ratios, with a word where they do not show which side leads."""
    each = [a / b for a, b in zip(above, below, strict=True)]
    return ratios(above, below) + (", one turn" if len(each) == 1 else ", a draw" * (min(each) <= 1 <= max(each)))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def machine() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    wide, gpus = "" if torch.backends.cpu.get_cpu_capability() == "AVX512" else " without AVX-512", "no GPU"
    if torch.accelerator.is_available():
        gpus = f"{torch.accelerator.device_count()} x {torch.get_device_module().get_device_name()}"
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of {found[1] if found else platform.machine()}{wide}, {gpus}; "
        f"torch {torch.__version__}, transformers {version('transformers')}."
    )
