"""`ep` beside transformers' own expert parallelism, and its traffic beside the formula."""

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import shardwright as sw
from benchmarks import harness
from shardwright.runtime.comm import collectives

SMALL = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2}
SMALL |= {"num_experts": 64, "moe_intermediate_size": 256, "num_experts_per_tok": 4, "vocab_size": 4096}
LENGTH, STEPS = 1024, 10


def traffic(folder: str) -> tuple[int, int]:
    """On each rank: the bytes that both sent in a step's all-to-alls, and how often a token had experts elsewhere."""
    model, visits = sw.load(folder, "ep=2", "float32"), torch.zeros((), dtype=torch.long)

    def count(_: object, args: tuple[torch.Tensor, ...]) -> None:
        visits.add_((args[1] // (SMALL["num_experts"] // 2) != dist.get_rank()).any(1).sum().cpu())

    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(count)
    sw.forward_backward(model, {"input_ids": torch.randint(4096, (2, LENGTH), generator=torch.manual_seed(0))})
    every: list[tuple[int, int]] = [(0, 0)] * 2
    dist.all_gather_object(every, (collectives.bytes_sent["all_to_all"], int(visits)))
    return every[0][0] + every[1][0], every[0][1] + every[1][1]


def section(bench: harness.Bench) -> str:
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(Qwen3MoeConfig(**SMALL)).save_pretrained(model := bench.folder / "moe")
    ways = {
        "ours, `ep=2`": harness.our_training(model, "ep=2", LENGTH, STEPS),
        "ours, `fsdp=2`": harness.our_training(model, "fsdp=2", LENGTH, STEPS),
        "transformers' `DistributedConfig(fsdp_size=2, ep_size=2)`": harness.peer_training("ep", model, LENGTH, STEPS),
    }
    runs = dict(zip(ways, harness.in_turns(bench, *ways.values()), strict=True))
    speeds = {name: [run.report["tokens_per_second"] for run in runs[name]] for name in ways}
    rows = [
        [name, harness.spread(found, ".0f"), harness.ratios(speeds["ours, `ep=2`"], found)]
        for name, found in speeds.items()
    ]
    own, _, peer = ways
    peaks = (harness.peak_of(runs[name]) for name in (own, peer))
    bench.headline("A mixture's step under `ep=2`", "transformers", speeds[own], speeds[peer], *peaks)
    sent, visits = sw.launch(traffic, str(model), ranks=2)
    formula = visits * 4 * (SMALL["hidden_size"] + SMALL["num_experts_per_tok"]) * 4
    return f"""This compares expert parallelism with FSDP, and with transformers' own expert parallelism. The model is a Qwen3-MoE with 4 layers (hidden size 256, 8 heads, 2 KV heads, 64 experts of width 256,
top-4 routing, a vocabulary of 4,096). It trains in float32 on two ranks with one thread and {LENGTH:,} tokens each, with fused AdamW and gradient clipping. All runs have {harness.SETTINGS}.
Steps 3 to {STEPS} are timed, in {bench.repeats} turns.

{harness.table(["setup", "tokens/s", "speed-up of our `ep=2` over it"], rows)}

In one step the ranks' all-to-alls send {sent:,} bytes. The [formula](layouts.md#traffic) gives {formula:,} for that routing."""
