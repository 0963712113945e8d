"""Time and memory of tokenizing, by `shardwright data`."""

import json
import os
import sys
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks import harness

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MB = 10**6
PEER = """
import os, sys, datasets, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
kind, cores = "json" if sys.argv[2].endswith("l") else "text", len(os.sched_getaffinity(0))
rows = datasets.load_dataset(kind, data_files=sys.argv[2], split="train", cache_dir=sys.argv[3])
def encode(batch):
    if kind == "text":
        return tokenizer(batch["text"], return_attention_mask=False)
    return {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}
rows.map(encode, batched=True, num_proc=cores, remove_columns=rows.column_names)
"""


def paragraphs() -> Iterator[str]:
    words = " ".join(topics.values()).split()
    return cycle(" ".join(words[at : at + 70]) + "\n" for at in range(0, len(words), 70))


def chat(texts: Iterator[str], turns: int, size: int | None = None) -> str:
    messages = [{"role": ("user", "assistant")[n % 2], "content": next(texts)[:size]} for n in range(turns)]
    return json.dumps({"messages": messages}) + "\n"


def fill(file: Path, size: int) -> Path:
    """Text, or chats of four turns."""
    texts, written = paragraphs(), 0
    with file.open("w") as stream:
        while written < size:
            written += stream.write(chat(texts, 4) if file.suffix == ".jsonl" else next(texts))
    return file


def section(bench: harness.Bench) -> str:
    cores, caches = len(os.sched_getaffinity(0)), (bench.folder / f"cache-{n}" for n in range(1000))

    def ours(*files: Path, one_core: bool = False) -> harness.Run:
        pinned = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))] if one_core else []
        data = [word for file in files for word in ("--data", file)]
        command = [*pinned, sys.executable, "-m", "shardwright", "data", MODEL, *data, "--show", 0, "--json"]
        return harness.run(command, 0.1, SHARDWRIGHT_CACHE=str(next(caches)))

    ours(small := fill(bench.folder / "small.jsonl", 1))  # downloads the tokenizer
    idle, speed, memory = ours(small), [], []

    def add(name: str, run: harness.Run) -> None:
        memory.append([name, f"{run.seconds:.0f}", f"{(run.peak - idle.peak) / MB:.0f}"])

    for name, file in (("text", "a.txt"), ("chats", "a.jsonl")):
        path, times = fill(bench.folder / file, 50 * MB), [[], [], []]
        for _ in range(bench.repeats):
            runs = (
                ours(path),
                ours(path, one_core=True),
                harness.run([sys.executable, "-c", PEER, MODEL, path, next(caches)]),
            )
            for column, run in zip(times, runs, strict=True):
                column.append(run.seconds)
        bench.headline(f"Reading 50 MB of {name}", "`datasets.map`", times[2], times[0])
        speed.append(
            [
                f"50 MB of {name}",
                harness.spread(times[0], ".0f"),
                *(harness.ratios(other, times[0]) for other in times[1:]),
            ]
        )
        add(f"50 MB of {name}", runs[0])
    add("1 GB, half of each", ours(fill(bench.folder / "b.txt", 500 * MB), fill(bench.folder / "b.jsonl", 500 * MB)))
    hard = {
        "one row of 15 MB": json.dumps({"text": fill(bench.folder / "c.txt", 15 * MB).read_text()}),
        "one chat of 2,000 turns": chat(paragraphs(), 2000),
        "one row of 2.4 MB of `=`": json.dumps({"text": "=" * 2_400_000}),
    }
    for name, row in hard.items():
        (bench.folder / "hard.jsonl").write_text(row)
        add(name, ours(bench.folder / "hard.jsonl"))
    return f"""`shardwright data` with SmolLM2's tokenizer and an empty cache, from command to report, on Python's documentation.
On one short row it takes {idle.seconds:.0f} s and {idle.peak / MB:.0f} MB, nearly all for imports. The peer is `datasets.map` with a process a core, in
batches. It finds no labels, and it tokenizes a text line by line.

{harness.table(["data", f"seconds on {cores} cores", "speed-up over one core", "speed-up over the peer"], speed)}

{harness.table(["data", "seconds", "MB above one short row, over all processes"], memory)}
"""
