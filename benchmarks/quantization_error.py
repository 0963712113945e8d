"""The error of more methods, on other kinds of text than the samples', and on a second model. Nothing is timed."""

import json
import sys
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import harness
from benchmarks.quantizing import LENGTH, compute_type, ours, scores, texts, theirs, windows
from shardwright.runtime.environment import ALLOCATOR

SCORED = 8
PEERS = {"gptq": "llm-compressor's GPTQ", "awq": "llm-compressor's AWQ", "autoround": "llm-compressor's AutoRound"}
# Pythia is stored in float16, and the peer would save it rounded to the type that it computes in.
MODELS = {harness.SMOL: ("", tuple(PEERS)), "EleutherAI/pythia-70m": ("float32", ("gptq",))}
KEPT = Path("build/peers")  # the peer's results, which take hours on a CPU. Remove them to make them again


def chats(file: Path) -> str:
    rows = (json.loads(line) for line in file.read_text().split("\n") if line)
    english = [row["messages"] for row in rows if row.get("lang", "en") == "en"]
    return "".join(AutoTokenizer.from_pretrained(harness.SMOL).apply_chat_template(english[:100], tokenize=False))


def section(bench: harness.Bench) -> str:
    data, rows = texts(bench), []
    samples, held_out = data / "wiki.valid.raw", {"WikiText": (data / "wiki.test.raw").read_text()}
    held_out |= {"a novel": (data / "moby_dick.txt").read_text()[100_000:], "chats": chats(data / "oasst1_val.jsonl")}
    for name, (dtype, methods) in MODELS.items():
        model, short = harness.downloaded(name), name.rpartition("/")[2]
        folders = {PEERS[method]: KEPT / f"{short}-{method}" for method in methods}
        for method in ("gptq", "gptaq", "awq+gptaq"):
            out = folders[f"our `{method}`"] = bench.folder / f"{short}-{method}"
            harness.run(ours(model, samples, out, "W4A16", method, 1, dtype), 60)
        for method, out in zip(methods, folders.values(), strict=False):
            if not (out / "config.json").exists():
                harness.run(theirs(model, samples, out, "W4A16", method, 1, dtype), 60, **ALLOCATOR)
        found = [scores({"": model} | folders, windows(model, text, SCORED)) for text in held_out.values()]
        for way in folders:
            rows.append([short, way, *(f"{x[way][1]:.3f} ({x[way][1] / x[PEERS['gptq']][1]:.2f})" for x in found)])
            print(*rows[-1], file=sys.stderr, flush=True)
    return f"""Each cell is the KL divergence of a W4A16 model from the original, with [the calibration samples above](#quantizing). In brackets is its ratio to the KL of the GPTQ in llm-compressor {harness.peer_python("llmcompressor")[1]}.
Each model is scored on {SCORED} windows of {LENGTH} tokens from three texts: WikiText-2's test text, *Moby-Dick*, and OpenAssistant's English chats in SmolLM2's chat template.

Both sides compute SmolLM2 in {compute_type()} and Pythia in float32. llm-compressor's GPTQ and AWQ use `imatrix_mse`. Its AutoRound takes its usual 200 steps per block, but on a CPU each step has 2 samples instead of 8.

{harness.table(["model", "method", *held_out], rows)}"""
