"""Steps of a reward model, beside TRL's `RewardTrainer`."""

from importlib.metadata import version

from benchmarks import harness, objectives


def section(bench: harness.Bench) -> str:
    return f"""SmolLM2-135M trains as a reward model in float32, on two ranks with one thread each. Each rank has two pairs in a step, with prompts of 448 tokens and answers of 64,
so TRL {version("trl")}'s `RewardTrainer` has no padding. Both sides have {harness.SETTINGS} and fused AdamW, and neither uses gradient checkpointing. We run under `fsdp=2`, and TRL
under DDP. Steps 2 to {objectives.STEPS} are timed, in {bench.repeats} turns. We compute 576 tokens of a pair's 1,024.

{objectives.compared(bench, ("reward",), bench.folder)}"""
