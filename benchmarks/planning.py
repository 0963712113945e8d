"""The planner's predictions beside measured steps and published runs, and the time that planning takes."""

import statistics
import time

import torch
from transformers import GlmMoeDsaConfig, GptOssConfig, LlamaConfig, Qwen3MoeConfig

import shardwright as sw
from benchmarks import harness
from shardwright.config import layout as layouts
from shardwright.config.shared import MemoryOptions
from shardwright.models.blueprint import Blueprint
from shardwright.plan import measure
from shardwright.plan.choices import Job
from shardwright.plan.model import PlannedModel
from shardwright.plan.run import Planner
from shardwright.runtime import hardware
from shardwright.runtime.comm import control, job
from tests.support.allocations import measured

SHAPES = {
    "narrow, 4 x 512 tokens": (harness.NARROW | {"num_hidden_layers": 10}, 4, 512),
    "wide, 4 x 128 tokens": (
        {
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "num_hidden_layers": 4,
            "vocab_size": 4096,
            "tie_word_embeddings": True,
        },
        4,
        128,
    ),
}
MODELS = {
    "Qwen3-30B-A3B": Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, max_position_embeddings=40960),
    "gpt-oss-20B": GptOssConfig(num_hidden_layers=24, num_local_experts=32),
    "GLM-5": GlmMoeDsaConfig(),
    "7b": LlamaConfig(max_position_embeddings=32768),
    "8b": LlamaConfig(
        intermediate_size=14336, num_key_value_heads=8, vocab_size=128256, max_position_embeddings=131072
    ),
    "70b": LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_attention_heads=64,
        num_key_value_heads=8,
        num_hidden_layers=80,
        vocab_size=128256,
        max_position_embeddings=131072,
    ),
}


def compared(folder: str, rows: int, length: int, repeats: int) -> list[tuple[str, float, float, float, float]]:
    """On each rank. For every layout: the errors of memory and bytes, and the predicted and measured seconds."""
    machine, blueprint, every = measure.in_job(), Blueprint.read(folder), layouts.every(job.size())
    asked, batch = (
        Job(job.size(), length, rows, "float32"),
        {"input_ids": torch.arange(rows * length).view(rows, -1) % 4000},
    )
    mine = {
        one: Planner(PlannedModel(blueprint), machine, str(one)).candidates(asked, 1)[0]
        for one in every[job.rank() :: job.size()]
    }
    guesses, found = {k: v for theirs in control.gather("planning", mine, patient=True) for k, v in theirs.items()}, []
    for one, guess in guesses.items():
        model = sw.load(
            folder,
            str(one),
            "float32",
            **{key: getattr(guess, key) for key in MemoryOptions.declared()},
        )
        peak, sent = map(
            max, zip(*control.gather("planning", measured(model, batch, guess.micro_batch_size)), strict=True)
        )
        optimizer, times = torch.optim.AdamW(model.parameters(), fused=True), [0.0]
        for _ in range(repeats + 2 if job.size() == 2 else 0):
            began = time.perf_counter()
            float(sw.forward_backward(model, batch, guess.micro_batch_size))
            optimizer.step()
            optimizer.zero_grad()
            times.append(max(control.gather("planning", time.perf_counter() - began)))
        found.append(
            (
                str(one),
                guess.peak_memory_bytes / peak - 1,
                guess.bytes_sent / sent - 1,
                guess.seconds_per_step,
                statistics.median(times[2:] or times),
            )
        )
    return found


def section(bench: harness.Bench) -> str:
    rows = []
    for index, (name, (sizes, *batch)) in enumerate(SHAPES.items()):
        harness.random_model(folder := bench.folder / str(index), **sizes)
        for ranks in (2, 4):
            names, memory, sent, guessed, real = zip(
                *sw.launch(compared, str(folder), *batch, bench.repeats, ranks=ranks, device="cpu"), strict=True
            )
            first = guessed.index(min(guessed))
            choice = f"`{names[first]}`, {real[first] / min(real):.2f}" if ranks == 2 else ""
            rows.append(
                [
                    name,
                    ranks,
                    len(names),
                    f"{min(memory):+.1%} to {max(memory):+.1%}",
                    f"{max(map(abs, sent)):.2%}",
                    choice,
                ]
            )
    for name, config in MODELS.items():
        config.save_pretrained(bench.folder / name)

    def seconds(model: str, preset: str, layout: str, length: int, batch: int, **fixed: object) -> float:
        planner = Planner(PlannedModel(Blueprint.read(bench.folder / model)), hardware.read(preset), layout)
        return planner.candidates(Job(8, length, batch, "bfloat16", fixed={"zero": 3} | fixed), 1, confirmed=0)[
            0
        ].seconds_per_step

    guess = 8192 * 2 / seconds("8b", "h100", "fsdp", 8192, 16)
    published = [
        [
            "Llama-3.1-8B, FSDP, 8 H100s, 8,192 tokens (torchtitan): tokens/s per GPU",
            "5,762",
            f"{guess:,.0f}",
            f"{guess / 5762 - 1:+.0%}",
        ]
    ]
    for model, theirs in (("Qwen3-30B-A3B", 11842), ("gpt-oss-20B", 13058)):
        guess = 4096 * 512 / 8 / seconds(model, "h100", "ep", 4096, 512)
        title = f"{model}, `ep=8`, 8 H100s, 4,096 tokens (NeMo Automodel; we assume 512 sequences per step): tokens/s per GPU"
        published.append([title, f"{theirs:,}", f"{guess:,.0f}", f"{guess / theirs - 1:+.0%}"])
    for axis, theirs in (("ring", 20.2), ("ulysses", 13.8), ("odysseus", 15.0), ("tpsp", 15.2)):
        guess = 10 * seconds("7b", "a100", axis, 32768, 1, grad_checkpoint=False, cpu_offload=False)
        published.append(
            [
                f"Llama-2-7B, `{axis}`, 8 A100s, 32K tokens (the Odysseus authors): seconds for ten steps",
                theirs,
                f"{guess:.1f}",
                f"{guess / theirs - 1:+.0%}",
            ]
        )
    large = harness.run(
        harness.ours(
            "plan", bench.folder / "70b", *"--ranks 1024 --hardware h100 --length 131072 --batch-size 64".split()
        )
    )
    mixture = harness.run(
        harness.ours("plan", bench.folder / "GLM-5", *"--ranks 256 --hardware h100 --length 8192".split())
    )
    search = harness.run(
        harness.ours(
            "autoshard", bench.folder / "7b", *"--mesh 2x4 --hardware a100 --dtype bfloat16 --length 2048".split()
        )
    )
    header = [
        "model and batch",
        "ranks",
        "layouts",
        "error in memory",
        "worst error in bytes sent",
        "first choice, and its time relative to the fastest layout",
    ]
    return f"""This compares the predictions of [`plan`](planning.md) with real steps, on CPU ranks in float32. It covers every layout of two Llamas, each with the options that `plan` chose for it. The measured
memory is the peak of torch's allocator over a step, plus the weights and AdamW's moments. The bytes sent are counted at each call of a collective.

{harness.table(header, rows)}

The next table compares the cost model's predictions for our code with published GPU runs of other libraries. Nothing in the cost model was fitted to those runs.

{harness.table(["run", "published", "predicted", "error"], published)}

`plan` takes {large.seconds:.0f} s and {large.peak / 1e9:.2f} GB for a 70B model on 1,024 devices at 131,072 tokens, and {mixture.seconds:.0f} s for GLM-5 on 256 devices at 8,192 tokens, with their dry runs.
`autoshard` takes {search.seconds:.0f} s for a 7B model on a 2x4 mesh, with an optimality gap of {search.report["map"]["prediction"]["optimality_gap"]:.2%}. All times are of the whole command."""
