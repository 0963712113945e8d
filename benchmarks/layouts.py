"""`ulysses` and `tp` beside the peers' own, and how the sequence layouts scale."""

import shardwright as sw
from benchmarks import harness
from benchmarks.scaling import ALONE, APART, LENGTH, SEQUENCE, scaling

EVEN = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 4,
    "vocab_size": 8192,
}
STEPS = 6


def section(bench: harness.Bench) -> str:
    model, narrow, rows = bench.folder / "even", bench.folder / "narrow", []
    harness.random_model(model, **EVEN)
    harness.random_model(narrow, **harness.NARROW | {"num_hidden_layers": 4, "vocab_size": 4096})
    python, deepspeed = harness.deepspeed()
    ringmaster = f"axolotl-ringmaster {harness.version_in(python, 'axolotl-ringmaster')}"
    peers = {"ulysses": {"ulysses": deepspeed, "ringmaster": ringmaster}, "tp": {"tp": "transformers"}}
    for axis, names in peers.items():
        commands = (harness.peer_training(way, model, 2048, STEPS) for way in names)
        found = harness.in_turns(bench, harness.our_training(model, f"{axis}=2", 2048, STEPS), *commands)
        ours, *others = ([run.report["tokens_per_second"] for run in runs] for runs in found)
        for name, theirs, runs in zip(names.values(), others, found[1:], strict=True):
            bench.headline(f"A step under `{axis}=2`", name, ours, theirs, *map(harness.peak_of, (found[0], runs)))
            rows.append([f"`{axis}=2`", name, harness.spread(ours, ".0f"), harness.spread(theirs, ".0f")])
            rows[-1].append(harness.ratios(ours, theirs))
    steps = sw.launch(scaling, str(narrow), turns := 2 * bench.repeats + 1, ranks=2)
    alone, apart = steps[ALONE][0], steps[APART][0]
    scaled = [[f"`{axis}=2`", *(harness.ratios(one, steps[axis][0]) for one in (alone, apart))] for axis in SEQUENCE]
    return f"""This compares our context and tensor parallelism with other implementations. The model is a Llama with head counts that the peers accept (4 layers, hidden size 512, 8 heads, 2 KV heads,
a vocabulary of 8,192). It trains on one sequence of 2,048 tokens in float32, with one thread per rank. Steps 3 to {STEPS} are timed, in {bench.repeats} turns. The peers have {harness.SETTINGS}.
DeepSpeed runs without its tiling, which costs time. Ringmaster runs with `fully_shard`. Its ring attention has no fused CPU kernel, and is left out.

{harness.table(["layout", "peer", "our tokens/s", "peer's tokens/s", "speed-up"], rows)}

The next table gives the speed-up from one rank to two, with one thread each, on {LENGTH:,} tokens of the [narrow model](#context) cut to four layers, in {turns} turns. The two cores slow each
other down: two independent ranks, which each run their own sequence and send nothing, reach a speed-up of only {harness.ratios(alone, [seconds / 2 for seconds in apart])}. The last column removes that effect, by using their time as the baseline.

{harness.table(["layout", "speed-up", "speed-up over a rank whose neighbour is busy"], scaled)}"""
