"""python -m benchmarks.gpu [PART ...]: all that needs a GPU, in parts of under 8 minutes, with no network."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from transformers import LlamaConfig

from benchmarks import harness, page, sampling, shapes
from shardwright.kernels import installed

SECONDS = 460  # for a part
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Scale:
    name: str
    sizes: dict[str, int]
    mixture: dict[str, int]  # a Qwen3.5 that one GPU trains, with four layers
    length: int  # of a timed sequence
    steps: int
    longest: int  # no context beyond this is tried, since one step would take minutes
    samples: int  # for GPTQ, each a quarter of `length`


REAL = Scale(
    "Llama-3-8B's shape",
    shapes.LLAMA_3_8B,
    shapes.QWEN3_5_35B_A3B | {"num_experts": 32, "vocab_size": 65536},
    length=8192,
    steps=8,
    longest=1 << 19,
    samples=128,
)
TINY = Scale(
    "a tiny Llama",
    {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "vocab_size": 4096,
    },
    dict.fromkeys(shapes.QWEN3_5_35B_A3B, 2)
    | dict.fromkeys(["hidden_size", "head_dim", "linear_key_head_dim", "linear_value_head_dim", "vocab_size"], 32)
    | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    length=64,
    steps=3,
    longest=1 << 11,
    samples=4,
)


class Part:
    def __init__(self, scale: Scale, folder: Path, memory: int) -> None:
        self.scale, self.folder, self.memory = scale, folder, memory
        self.ranks, self._deadline = torch.accelerator.device_count(), time.monotonic() + SECONDS

    def run(self, command: list[object]) -> harness.Run:
        return harness.run(command, 60, self._deadline - time.monotonic(), **OFFLINE)

    def model(self, ranks: int, most_layers: int) -> tuple[Path, int]:
        """A config that is cut in depth until the peer's step fits, with float32 weights and AdamW."""
        sizes, length = self.scale.sizes, self.scale.length
        width, inner, vocabulary = sizes["hidden_size"], sizes["intermediate_size"], sizes["vocab_size"]
        layer = width * (
            2 * width + 2 * width * sizes["num_key_value_heads"] // sizes["num_attention_heads"] + 3 * inner
        )
        fixed = 2 * vocabulary * width * (16 / ranks + 6) + 14 * length * vocabulary  # the last term is its logits
        each = layer * (16 / ranks + 2) + length * (36 * width + 8 * inner)
        layers = max(1, min(most_layers, int((0.85 * self.memory - fixed) // each)))
        LlamaConfig(**sizes, num_hidden_layers=layers, max_position_embeddings=1 << 20).save_pretrained(self.folder)
        return self.folder, layers

    def ours(self, model: Path, layout: str, length: int, steps: int, *more: str) -> dict[str, float]:
        return self.run(
            harness.our_training(model, layout, length, steps, "--random-init", *more, dtype="bfloat16")
        ).report

    def peer(self, model: Path, ranks: int, length: int, steps: int, *more: str) -> dict[str, float]:
        options = "--random-init", "--bfloat16", *more
        return self.run(harness.peer_training("fully_shard", model, length, steps, *options, ranks=ranks)).report


def check(part: Part) -> str:
    run = part.run(harness.ours("check"))
    report = run.report
    kernels = "\n".join(f"- {kernel}" for kernel in report["kernels"])
    return f"`shardwright check` passes its {len(report['results'])} cases in {run.seconds:.0f} s, on {report['machine']['devices']}. It ran these kernels:\n\n{kernels}"


def _pytest(part: Part, folder: str, few: str) -> str:
    device = torch.accelerator.current_accelerator().type
    chosen = ["-k", few] if part.scale is TINY else []
    run = part.run([sys.executable, "-m", "pytest", "-q", "--all", folder, "--device", device, *chosen])
    return f"`pytest --all {folder} --device {device}`: {run.output.splitlines()[-1]}."


def tests(part: Part) -> str:
    return _pytest(part, "tests/accelerator", "every_offload")


def kernels(part: Part) -> str:
    return _pytest(part, "tests/fused", "same_bits")


def _compared(part: Part, ways: dict[str, Callable[[], dict[str, float]]], turns: int) -> str:
    """A table of the ways, of which the first is ours."""
    runs = [{name: way() for name, way in ways.items()} for _ in range(1 if part.scale is TINY else turns)]
    speeds = {name: [run[name]["tokens_per_second"] / part.ranks for run in runs] for name in ways}
    peaks = {name: max(run[name]["peak_memory_bytes"] for run in runs) / 1e9 for name in ways}
    ours = next(iter(speeds.values()))
    rows = [
        [name, harness.spread(x, ".0f"), harness.ratios(ours, x), f"{peaks[name]:.3g}"] for name, x in speeds.items()
    ]
    return harness.table(["setup", "tokens/s per GPU", "our speed-up over it", "peak GB per GPU"], rows)


def _beside_fully_shard(part: Part, model: Path) -> str:
    ranks, length, steps = part.ranks, part.scale.length, part.scale.steps
    ways: dict[str, Callable[[], dict[str, float]]] = {
        "ours": lambda: part.ours(model, f"fsdp={ranks}", length, steps, "--zero", "2"),
        "transformers with `fully_shard`": lambda: part.peer(model, ranks, length, steps),
    }
    if runs_liger := torch.cuda.is_available() and installed.has("liger_kernel"):
        ways["the same with Liger"] = lambda: part.peer(model, ranks, length, steps, "--liger")
    return f"""Each of {ranks} GPUs gets one sequence of {length:,} tokens. All sides compute in bfloat16 with float32 master weights, keep the gathered weights for the backward pass,
clip gradients, and use fused AdamW. Steps 3 to {steps} are timed.{"" if runs_liger else " Liger is not installed, or does not run here."}

{_compared(part, ways, 2)}"""


def speed(part: Part) -> str:
    model, layers = part.model(part.ranks, 2 if part.scale is TINY else 32)
    return f"This trains on {part.scale.name} with random weights, cut to {layers} layers. {_beside_fully_shard(part, model)}"


def mixture(part: Part) -> str:
    sizes = part.scale.mixture
    shapes.qwen(4, sizes).save_pretrained(part.folder)
    return f"""This trains a Qwen3.5 mixture with random weights: 4 layers of hidden size {sizes["hidden_size"]:,}, with {sizes["num_experts"]} experts each. fla is {"" if installed.has("fla") else "not "}installed.
{_beside_fully_shard(part, part.folder)}"""


def qlora(part: Part) -> str:
    scale, model, layers = part.scale, part.folder / "model", 4
    harness.random_model(model, torch.bfloat16, **scale.sizes | {"vocab_size": 4096, "num_hidden_layers": layers})
    given, length = (model, f"ddp={part.ranks}"), scale.length // 4

    def ours(*more: str) -> dict[str, float]:
        return part.run(harness.our_training(*given, length, scale.steps, "--lora", 16, *more, dtype="bfloat16")).report

    ways = {"ours, QLoRA": lambda: ours("--qlora"), "ours, LoRA on bfloat16 weights": ours}
    if torch.cuda.is_available() and installed.has("bitsandbytes"):
        peer = harness.torchrun(part.ranks, harness.PEERS / "qlora.py", model, length, scale.steps, 16)
        ways["peft with bitsandbytes"] = lambda: part.run(peer).report
    return f"""This trains LoRA of rank 16 in bfloat16, on {layers} layers of {scale.name} with a vocabulary of 4,096, kept in NF4. Each of {part.ranks} GPUs gets {length:,} tokens under DDP.

{_compared(part, ways, 2)}"""


def sample(part: Part) -> str:
    scale, model = part.scale, part.folder / "model"
    layers, prompts, length = (1, 4, 16) if scale is TINY else (8, 32, 1024)
    harness.random_model(model, torch.bfloat16, **scale.sizes, num_hidden_layers=layers)
    asked = sampling.work(prompts, 8, scale.sizes["vocab_size"], length, (length // 8, length // 2))
    file = sampling.written(part.folder, "work", {"work": asked})

    def way(name: str, **options: object) -> dict[str, float]:
        report = part.run(sampling.command(name, model, file, **options)).report["work"]
        # The table divides by the count of GPUs, of which this uses one.
        return {
            "tokens_per_second": part.ranks * report["tokens"] / report["seconds"],
            "peak_memory_bytes": report["peak"],
        }

    ways = {"ours": partial(way, "ours", layout="fsdp"), "transformers' `generate`": partial(way, "generate")}
    if torch.cuda.is_available():
        ways["transformers' continuous batching"] = partial(way, "continuous")
    return f"""One GPU draws 8 samples each of {prompts} prompts of {length:,} tokens, with limits from {length // 8} to {length // 2} tokens. The model is {scale.name} in bfloat16, cut to {layers} layers.

{_compared(part, dict(ways), 1)}"""


def longest(peak: Callable[[int], float], start: int, memory: int, limit: int) -> int:
    """The longest sequence that really ran. Each try aims at where the line through the last two peaks meets `memory`,
    and after a failure, halves the gap.
    """
    ran: list[tuple[int, float]] = []
    length, too_long = start, 2 * limit
    for _ in range(8):
        try:
            ran.append((length, peak(length)))
        except TimeoutError:
            break
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            too_long = length
        best = ran[-1][0] if ran else 0
        if len(ran) < 2 or ran[-1][1] <= ran[-2][1]:
            aim = 2.0 * max(best, start)
        else:
            aim = best + (0.95 * memory - ran[-1][1]) * (best - ran[-2][0]) / (ran[-1][1] - ran[-2][1])
        length = min(limit, int(aim if too_long > limit else (best + too_long) / 2) // 32 * 32)
        if length <= 1.05 * best or not length:
            break
    return ran[-1][0] if ran else 0


def _context(part: Part, way: str, peak: Callable[[Path, int, int], dict[str, float]], start: int) -> str:
    ranks = min(part.ranks, 2)
    model, layers = part.model(ranks, 2 if part.scale is TINY else 4)
    found = longest(
        lambda length: peak(model, ranks, length)["peak_memory_bytes"], start, part.memory, part.scale.longest
    )
    limit = ", which is the longest that is tried" if found == part.scale.longest else ""
    return f"{way} trains two steps of {found:,} tokens{limit}, on {part.scale.name} cut to {layers} layers, on {ranks} GPUs."


def context(part: Part) -> str:
    def peak(model: Path, ranks: int, length: int) -> dict[str, float]:
        return part.ours(model, f"ring={ranks}", length, 2, "--activation-offload", "cpu")

    return _context(part, "`--layout ring --activation-offload cpu`", peak, 8 * part.scale.length)


def peer_context(part: Part) -> str:
    def peak(model: Path, ranks: int, length: int) -> dict[str, float]:
        return part.peer(model, ranks, length, 2, "--checkpoint", "--reshard")

    return _context(part, "transformers with `fully_shard` and checkpointing", peak, part.scale.length)


def gptq(part: Part) -> str:
    scale, model = part.scale, part.folder / "model"
    harness.random_model(model, torch.bfloat16, **scale.sizes | {"vocab_size": 1024, "num_hidden_layers": 1})
    options = (
        "--data",
        "random",
        "--samples",
        scale.samples,
        "--length",
        scale.length // 4,
        "--out",
        part.folder / "out",
    )
    report = part.run(harness.ours("quantize", model, *options)).report
    return (
        f"One block of {scale.name}, to W4A16 on {report['tokens']:,} random tokens and {part.ranks} GPUs, takes "
        f"{report['seconds']:.1f} s with its loading and saving, and {report['peak_memory_bytes'] / 1e9:.3g} GB on a GPU."
    )


PARTS = {
    "check": ("Self-test", check),
    "tests": ("Tests", tests),
    "kernels": ("Fused kernels", kernels),
    "speed": ("Speed", speed),
    "mixture": ("A Qwen3.5 mixture", mixture),
    "qlora": ("QLoRA", qlora),
    "sample": ("Sampling", sample),
    "context": ("Longest context", context),
    "peer-context": ("The peer's longest context", peer_context),
    "gptq": ("GPTQ", gptq),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--tiny", action="store_true", help="a dry run on a tiny model, whose figures mean nothing")
    parser.add_argument("--page", type=Path, default=page.PAGE)
    asked = parser.parse_args()
    if unknown := set(asked.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if not torch.accelerator.is_available():
        parser.error(f"the torch {torch.__version__} of {sys.executable} finds no GPU; set PYTHON to one that does")
    if asked.tiny and asked.page == page.PAGE:
        parser.error("a dry run must not write to the real page; give --page")
    memory, failed = torch.get_device_module().get_device_properties(0).total_memory, []
    for name in asked.parts or PARTS:
        title, work = PARTS[name]
        try:
            with tempfile.TemporaryDirectory(prefix="shardwright-gpu-") as folder:
                os.environ["SHARDWRIGHT_CACHE"] = f"{folder}/cache"
                body = work(Part(TINY if asked.tiny else REAL, Path(folder), memory))
        except (RuntimeError, TimeoutError) as error:  # the time on a GPU is too dear to stop at one failure
            print(f"{name} failed: {error}", file=sys.stderr)
            failed.append(name)
            continue
        print(body, flush=True)
        parts = page.sections(page.read(asked.page).get("GPU", ""), "###") | {title: f"{harness.machine()}\n\n{body}"}
        page.write("GPU", page.joined(parts, tuple(title for title, _ in PARTS.values()), "###"), asked.page)
    sys.exit(f"these parts failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
