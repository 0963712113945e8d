"""Whole steps of GRPO, with their sampling, beside TRL."""

import json
import random
from importlib.metadata import version

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from benchmarks import harness, hybrids

TITLE = "GRPO"
LENGTH, ANSWERS, LONGEST = 256, 8, 48


def _hybrid(bench: harness.Bench) -> str:
    folder, words = hybrids.saved(bench), ["<pad>", "</s>", *(f"w{n}" for n in range(hybrids.SMALL["vocab_size"] - 2))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>").save_pretrained(folder)
    return folder


def _compared(bench: harness.Bench, name: str, model: str, steps: int) -> list[list[str]]:
    tokenizer, draw = AutoTokenizer.from_pretrained(model), random.Random(0)
    words = [word.lstrip("Ġ") for word in sorted(tokenizer.get_vocab()) if word[0] in "Ġw" and word[1:].isalnum()]
    words = [word for word in words if len(tokenizer(f" {word}").input_ids) == 1]
    rows = ({"prompt": "".join(f" {word}" for word in draw.choices(words, k=LENGTH))} for _ in range(2 * steps))
    (file := bench.folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--objective", "grpo", "--reward", harness.PEERS / "timed_reward.py:parity", "--dtype", "float32"
    config = {"max_steps": steps, "num_generations": ANSWERS, "max_completion_length": LONGEST}
    ways = {
        "ours, `fsdp=2`": harness.ours(
            "train", model, "--data", file, *flags, "--max-new-tokens", LONGEST, "--ranks", 2
        ),
    }
    for rows_at_once in (2, ANSWERS):
        config |= {"per_device_train_batch_size": rows_at_once, "gradient_accumulation_steps": ANSWERS // rows_at_once}
        given = model, file, bench.folder / "out", json.dumps(config)
        ways[f"TRL, {rows_at_once} rows at once"] = harness.torchrun(2, harness.PEERS / "trl_grpo.py", *given)
    seconds, peaks = ({way: list[float]() for way in ways} for _ in range(2))
    for turn in range(bench.repeats):
        for way in list(ways)[:: -1 if turn % 2 else 1]:
            (times := bench.folder / "times").write_text("")
            peaks[way].append(harness.equipped(ways[way], STEP_TIMES=str(times)).report["peak_memory_bytes"] / 1e9)
            _, second, *_, last = map(float, times.read_text().split())
            seconds[way].append((last - second) / (steps - 2))
    own, *others = ways
    peer = min(others, key=lambda way: sum(seconds[way]))
    theirs, job = seconds[peer], f"A whole step of GRPO, {'hybrid' if 'hybrid' in name else 'dense'}"
    bench.headline(job, "TRL", theirs, seconds[own], max(peaks[own]), min(max(peaks[way]) for way in others))
    return [
        [name, way, harness.spread(x), harness.ratios(theirs, x), harness.spread(peaks[way])]
        for way, x in seconds.items()
    ]


def section(bench: harness.Bench) -> str:
    rows = _compared(bench, "SmolLM2-135M", harness.downloaded(harness.SMOL), 4)
    rows += _compared(bench, "[the small hybrid](#hybrids)", _hybrid(bench), 12)
    return f"""Whole steps of `train --objective grpo` against TRL {version("trl")}'s `GRPOTrainer`: sampling, rewards and the update of all weights. Each of two ranks has one thread and one prompt
of {LENGTH} random words, and samples {ANSWERS} answers of up to {LONGEST} tokens in float32. The reward differs within every group, so none is skipped. Both have {harness.SETTINGS},
and no gradient checkpointing. TRL samples with transformers' `generate`, which [is faster here](#sampling) than its continuous batching, and updates under DDP.
A step is timed from one call of the reward to the next, after the second, in {bench.repeats} turns.
The page's first table compares with TRL's faster setup for speed, and with its smaller one for memory.

{harness.table(["model", "setup", "seconds a step", "steps a second, relative to TRL's faster setup", "peak GB per rank"], rows)}"""
