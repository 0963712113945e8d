"""QLoRA beside peft with bitsandbytes: speed, and the bytes of a rank's frozen weights."""

from importlib.metadata import version

import torch

import shardwright as sw
from benchmarks import harness
from shardwright.parallel.state import state_of
from tests.support.allocations import peak_above_start

SIZES = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 8, "vocab_size": 1024}
LENGTH, STEPS, RANK = 512, 5, 16
TITLE = "QLoRA"


def weights(folder: str) -> list[tuple[int, int, int]]:
    """On each rank, for ddp and fsdp: its bytes in bfloat16, those that it holds, and the peak while it loads."""
    found, models = [], []
    for layout in ("ddp", "fsdp"):
        plain = sum(
            param.local.nbytes for param in state_of(sw.load(folder, layout, "bfloat16", trainable=False)).params
        )
        peak = peak_above_start(lambda layout=layout: models.append(sw.load(folder, layout, "bfloat16", packed="nf4")))
        found.append((plain, sum(param.local.nbytes for param in state_of(models.pop()).params), peak))
    return found


def section(bench: harness.Bench) -> str:
    size = harness.random_model(model := bench.folder / "llama", torch.bfloat16, **SIZES)
    peer = f"peft {version('peft')} with bitsandbytes {version('bitsandbytes')}, DDP"
    ways = {
        f"ours, `{layout}`": harness.our_training(model, layout, LENGTH, STEPS, "--qlora", "--lora", RANK)
        for layout in ("ddp=2", "fsdp=2")
    } | {peer: harness.torchrun(2, harness.PEERS / "qlora.py", model, LENGTH, STEPS, RANK)}
    runs = dict(zip(ways, harness.in_turns(bench, *ways.values()), strict=True))
    speeds = {name: [run.report["tokens_per_second"] for run in runs[name]] for name in ways}
    rows = [
        [
            name,
            harness.spread(found, ".0f"),
            harness.ratios(found, speeds[peer]),
            harness.spread([run.report["peak_memory_bytes"] / 1e9 for run in runs[name]], ".2f"),
        ]
        for name, found in speeds.items()
    ]
    shares = [
        f"{held / plain:.3f} at rest and {peak / plain:.3f} while loading"
        for plain, held, peak in sw.launch(weights, str(model), ranks=2)
    ]
    return f"""A Llama of {size / 2e6:.0f}M parameters (8 layers of width 1,024, MLP 3,584, a vocabulary of 1,024) in NF4, with LoRA of rank {RANK} on all
linear layers, computed in float32 on two ranks of one thread with {LENGTH} tokens each. All have {harness.SETTINGS}{harness.LINEAR_ONLY}. Steps 3 to {STEPS}
are timed, in {bench.repeats} runs.

{harness.table(["way", "tokens/s", "speed-up", "a rank's peak, GB"], rows)}

Of a rank's bytes in bfloat16, its weights take {shares[0]} under `ddp=2`, and
{shares[1]} under `fsdp=2`, where the share itself is half as large. These are of torch's allocator. The peer's take
{runs[peer][0].report["held"] / size:.3f}, with its embedding and head in float32."""
