"""DPO, a group of answers to one prompt, and distillation, beside TRL's trainers."""

import json
import sys
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

import shardwright as sw
from benchmarks import harness
from shardwright.runtime.comm import control
from shardwright.runtime.memory import usage

STEPS, RANKS, VOCABULARY = 3, 2, 49152
TEACHER = {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}
TEACHER |= {"num_hidden_layers": 8, "vocab_size": VOCABULARY, "tie_word_embeddings": True}


@dataclass(frozen=True)
class Work:
    title: str
    rows: int  # of a rank in a step
    prompt: int
    answer: int


WORKS = {
    "dpo": Work("DPO", 2, 448, 64),
    "group": Work("eight answers", 8, 448, 64),
    "distill": Work("distillation", 2, 64, 448),
    "reward": Work("a reward model", 2, 448, 64),
}
PAIRED = ("dpo", "reward")


def written(name: str, file: Path) -> Path:
    work, generator, rows = WORKS[name], torch.Generator().manual_seed(0), []

    def tokens(count: int) -> list[int]:
        return torch.randint(17, VOCABULARY, (count,), generator=generator).tolist()

    for index in range(STEPS * RANKS * work.rows):
        prompt = rows[-1]["prompt_ids"] if name == "group" and index % work.rows else tokens(work.prompt)
        if name in PAIRED:
            rows.append({"prompt_ids": prompt, "chosen_ids": tokens(work.answer), "rejected_ids": tokens(work.answer)})
        else:
            answer = tokens(work.answer)
            rows.append({"prompt_ids": prompt, "completion_ids": answer, "input_ids": prompt + answer})
            rows[-1]["labels"] = [-100] * len(prompt) + answer
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


def group_steps(file: str, layout: str) -> dict[str, float]:
    model, rows = sw.load(harness.SMOL, layout, "float32").train(), Path(file).read_text().splitlines()
    optimizer, size, ends = sw.make_optimizer(model, lr=1e-6), WORKS["group"].rows, []
    advantages = torch.linspace(-1, 1, size, device=model.device).repeat(RANKS)
    for start in range(0, len(rows), size * RANKS):
        batch = {
            key: [json.loads(row)[key] for row in rows[start : start + size * RANKS]] for key in ("input_ids", "labels")
        }
        sw.forward_backward(model, batch, loss_fn=lambda x: -(advantages[:, None] * (x - x.detach()).exp()).mean())
        float(sw.clip_grad_norm(model, 1.0))
        optimizer.step()
        optimizer.zero_grad()
        peak = max(control.gather("objectives", usage.peak_bytes(model.device)))
        ends.append(time.time())
    return {"seconds": (ends[-1] - ends[0]) / (STEPS - 1), "peak_memory_bytes": peak}


def ours(name: str, file: Path, teacher: Path, layout: str) -> dict[str, float]:
    if name == "group":
        return harness.equipped([sys.executable, "-m", __name__, file, layout]).report
    rows, out = RANKS * WORKS[name].rows, file.with_name("ours")
    options = (
        "--dtype",
        "float32",
        "--layout",
        layout,
        "--length",
        512,
        "--batch-size",
        rows,
        "--out",
        out,
        "--overwrite",
    )
    command = harness.ours("train", harness.SMOL, "--data", file, "--objective", name, *options)
    command += ["--teacher", teacher] if name == "distill" else []
    report = harness.equipped(command).report
    steps, tokens = (out / "metrics.jsonl").read_text().splitlines()[1:], rows * (1024 if name in PAIRED else 512)
    return report | {"seconds": sum(tokens / json.loads(step)["tokens_per_second"] for step in steps) / len(steps)}


def theirs(name: str, file: Path, teacher: Path) -> dict[str, float]:
    given = name, harness.SMOL, teacher, file, WORKS[name].rows, STEPS, file.with_name("trl")
    command = harness.torchrun(RANKS, harness.PEERS / "trl_step.py", *given)
    return harness.equipped(command).report


def compared(bench: harness.Bench, names: tuple[str, ...], teacher: Path) -> str:
    rows = []
    for name in names:
        given, title = (name, written(name, bench.folder / f"{name}.jsonl"), teacher), WORKS[name].title
        turns = [(ours(*given, "fsdp=2"), theirs(*given)) for _ in range(bench.repeats)]
        seconds, peaks = (
            [[turn[side][key] for turn in turns] for side in (0, 1)] for key in ("seconds", "peak_memory_bytes")
        )
        gigabytes = [harness.spread([peak / 1e9 for peak in side], ".2f") for side in peaks]
        bench.headline(f"A training step: {title}", "TRL", seconds[1], seconds[0], *map(max, peaks))
        rows.append([title, *map(harness.spread, seconds), harness.ratios(seconds[1], seconds[0]), *gigabytes])
    header = ["work", "our seconds per step", "TRL's seconds", "speed-up", "our peak GB per rank", "TRL's peak GB"]
    return harness.table(header, rows)


def section(bench: harness.Bench) -> str:
    size = harness.random_model(teacher := bench.folder / "teacher", **TEACHER)
    return f"""SmolLM2-135M trains in float32 on two ranks with one thread each. Both sides have {harness.SETTINGS} and fused AdamW, and neither uses gradient
checkpointing. We run under `fsdp=2`. TRL {version("trl")} runs under DDP, because it shards only on GPUs. Steps 2 to {STEPS} are timed, in {bench.repeats} turns.

- DPO: two pairs per rank, with prompts of 448 tokens and answers of 64. Both sides have precomputed the reference log-probabilities.
- Eight answers: a policy-gradient step on eight answers to one prompt per rank, of the same lengths. The peer is `GRPOTrainer`, in micro-batches of two rows. Sampling is not included.
- Distillation: two rows of 512 tokens per rank, 448 of them labelled. The teacher has random weights, a hidden size of 960 and {size / 4e6:.0f}M parameters.

{compared(bench, ("dpo", "group", "distill"), teacher)}"""


if __name__ == "__main__":
    print(json.dumps(sw.launch(group_steps, *sys.argv[1:], ranks=RANKS)))
