"""The error of our other methods, with no data, and after distillation, beside AutoRound and llama.cpp."""

import json
import os
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

from transformers import AutoTokenizer

from benchmarks import harness
from benchmarks.quantizing import (
    GROUP,
    KINDS,
    LENGTH,
    PYTHIA,
    SAMPLES,
    cells,
    compute_type,
    divergences,
    ours,
    samples,
    short,
    texts,
    theirs,
)
from shardwright.jobs.quantize import prompts

MORE_SAMPLES, STEPS, WRITTEN = 96, 360, 120
DISTILLED = (harness.SMOL, PYTHIA)
THEN = "that, and then distillation"
MODELS = (*DISTILLED, "EleutherAI/pythia-160m")


@dataclass(frozen=True)
class Way:
    """A result, and what makes it on one core."""

    folder: Path
    make: Callable[[Path], harness.Run]
    start: "Way | None" = None  # the result that it goes on from
    is_slow: bool = False

    @property
    def seconds(self) -> Path:
        """A file that marks the result as finished."""
        return self.folder / "seconds"

    def run(self) -> None:
        if self.start:
            self.start.run()
        if not self.seconds.exists():
            shutil.rmtree(self.folder, ignore_errors=True)
            seconds = self.make(self.folder).seconds
            self.seconds.write_text(f"{seconds:.0f}")
            print(f"{self.folder.name} took {seconds:.0f} s", file=sys.stderr, flush=True)


def iq4_nl(model: str, rows: Path, out: Path) -> harness.Run:
    """llama.cpp's result, dequantized. Its embedding stays in 16 bits, as ours does."""
    programs, python = Path(os.environ["LLAMA_CPP"]), harness.peer_python("llmcompressor")[0]
    folder, tokenizer = harness.downloaded(model), AutoTokenizer.from_pretrained(model)
    text, whole, matrix, small = (rows.with_name(x) for x in ("text.txt", "whole.gguf", "imatrix.gguf", "small.gguf"))
    text.write_text("".join(tokenizer.decode(json.loads(row)["input_ids"]) for row in rows.read_text().splitlines()))
    for command in (
        [python, os.environ["CONVERTER"], folder, "--outtype", "bf16", "--outfile", whole],
        [programs / "llama-imatrix", "-m", whole, "-f", text, "-c", LENGTH, "--parse-special", "-o", matrix],
        [programs / "llama-quantize", "--imatrix", matrix, "--token-embedding-type", "bf16", whole, small, "IQ4_NL"],
    ):
        harness.equipped(command, LLAMA_ARG_THREADS="1")
    return harness.equipped([python, harness.PEERS / "from_gguf.py", folder, small, out])


def prose(bench: harness.Bench, model: str) -> Path:
    """A file of texts that the original wrote, from the openings that `quantize` gives it."""
    asked, answers, file = (bench.folder / f"{short(model)}-{name}.jsonl" for name in ("openings", "answers", "prose"))
    random = Random(1)
    openings = [prompts.opening(prompts.PROSE, turn, random) for turn in range(WRITTEN)]
    asked.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in openings))
    options = "--prompts", asked, "--raw", "--temperature", 1, "--max-new-tokens", LENGTH, "--out", answers
    harness.equipped(harness.ours("generate", harness.downloaded(model), *options, "--dtype", compute_type(model)))
    with answers.open() as lines:
        rows = [{"text": row["prompt"] + row["samples"][0]} for row in map(json.loads, lines)]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def distilled(bench: harness.Bench, model: str, start: Path, out: Path) -> harness.Run:
    options = "--objective", "distill", "--teacher", harness.downloaded(model), "--keep-quantized", "--steps", STEPS
    options += "--data", samples(bench, model, 2 * STEPS // 3), "--data", prose(bench, model), "--data-weights", "2,1"
    options += "--length", LENGTH, "--batch-size", 1
    options += "--dtype", compute_type(model), "--ranks", 1, "--out", out
    return harness.equipped(harness.ours("train", start, *options))


def ways(bench: harness.Bench, model: str) -> dict[str, Way]:
    given, own = samples(bench, model), lambda name: bench.folder / f"{short(model)}-{name}"

    def by_us(name: str, rows: Path | None, **more: object) -> Way:
        return Way(own(name), lambda out: harness.equipped(ours(model, rows, out, ranks=1, **more)))

    def by_peer(method: str) -> Way:
        command = theirs(model, given, out := own(f"peer-{method}"), method, ranks=1)
        return Way(out, lambda _: harness.equipped(command), is_slow=method == "autoround")

    best = "awq+gptaq"
    found = {
        "llm-compressor's GPTQ": by_peer("gptq"),
        "llm-compressor's AutoRound": by_peer("autoround"),
        "`gptq`": by_us("gptq", given),
        "`gptq` on WikiText alone": by_us("wiki", samples(bench, model, with_chats=False)),
        "`gptq` with no data": by_us("own", None),
        "`awq+gptaq`": by_us("best", given, method=best),
    }
    if model in DISTILLED:
        more = {"method": best, "samples": MORE_SAMPLES, "own_samples": MORE_SAMPLES}
        start = by_us("more", samples(bench, model, MORE_SAMPLES), **more)
        found[f"`awq+gptaq` on {MORE_SAMPLES} windows, and {MORE_SAMPLES} of its own"] = start
        found[THEN] = Way(own("distilled"), partial(distilled, bench, model, start.folder), start, is_slow=True)
    if model == harness.SMOL:
        found["llama.cpp's IQ4_NL"] = Way(own("iq4_nl"), partial(iq4_nl, model, given))
        found["`gptq` in groups of 32"] = by_us("32", given, group_size=32)
        found["`awq+gptaq` in groups of 32"] = by_us("best32", given, group_size=32, method=best)
    return found


def make(every: list[Way]) -> None:
    """One on each core, and the slow ones first."""
    starts = [way.start for way in every]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        last = sorted((way for way in every if way not in starts), key=lambda way: not way.is_slow)
        runs = [pool.submit(way.run) for way in last]
    for run in runs:  # a failure has not stopped the others
        run.result()


def section(bench: harness.Bench) -> str:
    if not all(map(os.environ.get, ("LLAMA_CPP", "CONVERTER"))):
        raise SystemExit("set LLAMA_CPP and CONVERTER, as docs/serving.md says")
    every, rows = {model: ways(bench, model) for model in MODELS}, []
    make([way for some in every.values() for way in some.values()])
    for model, some in every.items():
        found = {name: divergences(texts(bench), model, way.folder) for name, way in some.items()}
        rows += [[short(model), name, *cells(kls, next(iter(found.values())))] for name, kls in found.items()]
    minutes = [int(every[model][THEN].seconds.read_text()) / 60 for model in DISTILLED]
    return f"""The samples, the scored texts and the measure are [those above](#quantizing), and the ratio is to the GPTQ of llm-compressor {harness.peer_python("llmcompressor")[1]}. All compute SmolLM2 in {compute_type()} and Pythia in float32.
Groups have {GROUP} weights unless a row says otherwise. All rows are from one run, in which each method has one rank and one core. Sums in another order turn some codes, so GPTQ differs a little from its two ranks above.

- With no data, the model writes {SAMPLES} samples of up to {LENGTH} tokens.
- Distillation is `train --keep-quantized --objective distill` at its default rates, for {STEPS} steps of one window. Two thirds are from the same two sources, and a third from {WRITTEN} texts that the original wrote with `generate`. On one core it takes {minutes[0]:.0f} minutes for SmolLM2, and {minutes[1]:.0f} for Pythia-70M.
- AutoRound takes its usual 200 steps per block, but on a CPU each step has 2 samples instead of 8. For Pythia its mixed precision is off.
- IQ4_NL has an importance matrix from the same samples, and 4.5 bits a weight, as our groups of 32 do. Its embedding is left in 16 bits, like ours. It is scored with its weights dequantized.

{harness.table(["model", "method", *KINDS], rows)}"""
