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
    for own in list(ways)[:-1]:
        peaks = (harness.peak_of(runs[name]) for name in (own, peer))
        job = f"A step of QLoRA under {own.removeprefix('ours, ')}"
        bench.headline(job, "peft with bitsandbytes", speeds[own], speeds[peer], *peaks)
    shares = [
        f"{held / plain:.3f} once loaded and {peak / plain:.3f} at the peak of loading"
        for plain, held, peak in sw.launch(weights, str(model), ranks=2)
    ]
    return f"""The model is a Llama with {size / 2e6:.0f}M parameters (8 layers, hidden size 1,024, MLP width 3,584, a vocabulary of 1,024), kept in NF4, with LoRA of rank {RANK} on all
linear layers. It computes in float32 on two ranks with one thread and {LENGTH} tokens each. All runs have {harness.SETTINGS}. Steps 3 to {STEPS}
are timed, in {bench.repeats} turns.

{harness.table(["setup", "tokens/s", "speed relative to peft", "peak GB per rank"], rows)}

The next figures are a rank's memory for the frozen weights, measured in torch's allocator, as a fraction of what the same weights take in bfloat16. Under `ddp=2` it is
{shares[0]}. Under `fsdp=2`, where a rank holds only half of the weights, it is {shares[1]}. For the peer it is
{runs[peer][0].report["held"] / size:.3f}, with its embedding and LM head in float32."""
